"""The front end's life: it loads, serves until a signal or an engine's failure, and drains."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import time
from collections.abc import Iterator

import psutil
import uvicorn
import uvloop

from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.process.replicas import Replicas
from octavo_server.api.app import build_app
from octavo_server.connection import MAX_SILENCE_S, Connection
from octavo_server.service import Service
from octavo_server.settings import Settings
from octavo_server.status import log_status
from octavo_server.tls import tls_context

_SHUTTING_DOWN = "The server is shutting down."
_FLUSH_TIMEOUT_S = 3  # for clients to read what was written to them before the end
_OPEN_FILES = 65536
# uvloop accepts one connection for each listening socket in a turn of its loop, and under load a
# turn lasts as long as a step. With one socket, the last of a burst of clients waits for seconds.
_NUM_ACCEPTORS = 32


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled here, so that health can fail while requests finish."""
        yield


def serve(
    listener: socket.socket, engines: Replicas, options: EngineOptions, settings: Settings
) -> None:
    """Returns after a clean shutdown, and raises `SystemExit` if an engine fails."""
    service = Service(engines, options, settings)
    config = uvicorn.Config(
        build_app(service, settings),
        http=Connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=MAX_SILENCE_S,
        timeout_graceful_shutdown=_FLUSH_TIMEOUT_S,
    )
    config.load()
    config.ssl = tls_context(settings)  # uvicorn's own would prompt for a key's password
    _allow_many_connections()
    gc.freeze()  # or each full collection would walk every imported module
    failure = uvloop.run(_run(_HttpServer(config), listener, service, settings))
    wind_up(service)
    if failure:
        raise SystemExit(f"octavo: {failure}")


def wind_up(service: Service) -> None:
    service.flush_traces()
    for child in psutil.Process().children():  # a grammar's trial would hold up the exit
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


async def _run(
    server: uvicorn.Server, listener: socket.socket, service: Service, settings: Settings
) -> str | None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    scheme = "https" if settings.asks_for_tls else "http"
    logger.info("Serving %s at %s://%s:%d", service.models.main_name, scheme, address, port)

    # A failure in any of these tasks ends the process, for its supervisor to restart.
    async with asyncio.TaskGroup() as group:
        http = group.create_task(server.serve([listener.dup() for _ in range(_NUM_ACCEPTORS)]))
        death = group.create_task(service.llm.wait_until_failed())
        drain = group.create_task(_drain_on_signal(signals, service, settings.shutdown_timeout))
        tasks = [death, drain]
        if not settings.disable_log_stats:
            tasks.append(group.create_task(log_status(service.metrics)))
        await asyncio.wait([death, drain], return_when=asyncio.FIRST_COMPLETED)

        failure = death.result() if death.done() else None
        service.llm.fail_all(failure or _SHUTTING_DOWN)
        listener.close()
        server.should_exit = True
        await http
        for task in tasks:
            task.cancel()
    return failure


async def _drain_on_signal(
    signals: asyncio.Queue[None], service: Service, timeout_s: float
) -> None:
    """Returns when the open requests are done, the time is up, or a second signal comes."""
    await signals.get()
    service.llm.stop_admitting(_SHUTTING_DOWN)
    if service.num_open:
        logger.info(
            "Shutting down when %d open requests finish, or in %g s. Signal again to stop now.",
            service.num_open,
            timeout_s,
        )
    deadline = time.monotonic() + timeout_s
    while service.num_open and signals.empty() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is fewer than the streams that one GPU can feed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
