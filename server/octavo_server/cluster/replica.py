"""One replica: the app and the engine process of `octavo serve`, fed by calls, not by a socket."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from prometheus_client import Metric
from ray import serve

from octavo.logs import log_to_stderr, logger
from octavo.options import EngineOptions
from octavo.process.replicas import Replicas
from octavo_server.cluster.link import Parts, Submission
from octavo_server.cluster.outboxes import Outboxes
from octavo_server.cluster.pace import Pace
from octavo_server.cluster.ray_patches import keep_actor_on_loopback
from octavo_server.commands.serve import keep_front_end_light
from octavo_server.settings import Settings


class Replica:
    # Being async, this runs on the actor's event loop.
    async def __init__(self, options: EngineOptions, settings: Settings) -> None:  # type: ignore[misc]
        log_to_stderr()
        keep_actor_on_loopback()
        with contextlib.ExitStack() as stack:
            process = stack.enter_context(Replicas(options))
            keep_front_end_light()
            from octavo_server.api.app import build_app
            from octavo_server.service import Service

            self._service = Service(process, options, settings)
            self._outboxes = Outboxes(build_app(self._service, settings), self._pause_s)
            stack.pop_all()
        self._process, self._pace = process, Pace()
        self._running = asyncio.create_task(self._exit_with_engine())

    async def __del__(self) -> None:
        """Serve awaits this at an orderly end, in which the engine's death is no failure."""
        if hasattr(self, "_running"):  # or it failed to start
            self._running.cancel()
            await asyncio.wait([self._running])
            self._service.llm.shutdown()
            self._service.flush_traces()

    async def submit(self, link: str, requests: Submission, delay_s: float) -> None:
        self._pace.note_delay(delay_s)
        self._outboxes.submit(link, requests)

    async def answers(self, link: str) -> AsyncIterator[Parts]:
        async with contextlib.aclosing(self._outboxes.answers(link)) as answers:
            async for parts in answers:
                yield parts

    async def metrics(self) -> tuple[int, list[Metric]]:
        return serve.get_replica_context().rank.rank, self._service.metrics[0].collect()

    async def fail_all(self, reason: str) -> None:
        self._service.llm.fail_all(reason)

    async def describe_stall(self) -> str | None:
        return self._process.describe_stall()

    async def check_health(self) -> None:
        """Ray replaces a replica whose loop does not get to this, or whose work has stopped."""
        if self._running.done():
            self._running.result()

    def _pause_s(self) -> float:
        num_streams = self._outboxes.num_requests * serve.get_replica_context().world_size
        return self._pace.pause_s(num_streams)

    async def _exit_with_engine(self) -> None:
        logger.error("%s", await self._service.llm.wait_until_failed())
        self._service.llm.shutdown()
        # Ray stops routing to a dead actor at once, but to an unhealthy one only after three
        # checks. Until then this one would look idle, draw all requests, and refuse them.
        os._exit(1)
