"""The engine's process. It lives exactly as long as its standard input stays open."""

import os
import shutil
import signal
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

import msgspec
import zmq
from msgspec.structs import replace

from octavo.child_options import unpack_options
from octavo.children import (
    die_with_parent,
    freeze_objects,
    import_torch_and_triton,
    keep_terminal_output,
)
from octavo.control.calls import Call
from octavo.errors import StartupError
from octavo.launch import launch_engine
from octavo.logs import log_to_stderr, logger
from octavo.lora.adapter import Adapter
from octavo.messages import Vocabulary
from octavo.process.wire import (
    Abort,
    Add,
    Command,
    DropAdapter,
    Pause,
    Ping,
    Resume,
    Started,
    Step,
    open_sockets,
)
from octavo.reports import EngineStats
from octavo.streams import ignore_stderr_failures

if TYPE_CHECKING:
    from octavo.launch import AnyEngine


def main(parent_id: str, folder: str, options_json: str) -> None:
    # A supervisor may signal every process, but only the front end knows when requests are done.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    keep_terminal_output()
    # Before the lifeline, which removes the folder if the parent is already gone.
    commands, reports = open_sockets(folder, inbox="commands", outbox="reports")
    lifeline = threading.Thread(target=_exit_with_parent, args=[folder], daemon=True)
    lifeline.start()
    commands.recv()  # a ping: both sockets are connected, and need their files no longer
    shutil.rmtree(folder, ignore_errors=True)
    die_with_parent(int(parent_id))  # even when stopped or wedged, which the lifeline cannot do
    ignore_stderr_failures()
    log_to_stderr()
    try:
        options = unpack_options(options_json)
        if options.tensor_parallel_size == 1:  # or else the workers must be started first
            import_torch_and_triton()
        engine = launch_engine(options)
    except StartupError as error:
        reports.send(msgspec.msgpack.encode(Started(error=str(error))))
        lifeline.join()
        return
    freeze_objects()
    engine.on_failure(_exit_failed)
    reports.send(msgspec.msgpack.encode(Started(engine.info)))
    _serve(engine, commands, reports)


def _serve(engine: "AnyEngine", commands: zmq.Socket, reports: zmq.Socket) -> NoReturn:
    decode, encode = msgspec.msgpack.Decoder(Command).decode, msgspec.msgpack.Encoder().encode
    adapters: dict[int, Adapter] = {}
    reported: EngineStats | None = engine.stats()  # None while a report is owed

    def can_step() -> bool:
        return engine.has_work and engine.control.may_step

    while True:
        while commands.get(zmq.EVENTS) or (reported is not None and not can_step()):
            match decode(commands.recv()):
                case Add() as job:
                    if named := job.shared.adapter:
                        job.shared = replace(job.shared, adapter=adapters[named.id])
                    for request in job.unpack():
                        engine.add(request)
                    del job, request  # Either may refer to an adapter's weights.
                case Abort(request_ids):
                    for request_id in request_ids:
                        engine.abort(request_id)
                    reported = None
                case Pause(request_ids):
                    for request_id in request_ids:
                        engine.pause(request_id)
                    reported = None
                case Resume(request_ids):
                    for request_id in request_ids:
                        engine.resume(request_id)
                case Ping() if not can_step():  # or else only progress shows that it is well
                    reported = None
                case Vocabulary() as vocabulary:
                    engine.use_vocabulary(vocabulary)
                case Adapter() as adapter:
                    adapters[adapter.id] = adapter
                    del adapter  # or this name would keep its weights after they are dropped
                case DropAdapter(adapter_id):
                    del adapters[adapter_id]
                case call if isinstance(call, Call):
                    updates, outcome = engine.commit(), engine.control.call(call)
                    reports.send(encode(Step(updates, reported := engine.stats(), outcome)))
                    del call  # It may hold a batch of weights.
        updates = []
        if can_step():
            engine.control.prepare()
            updates = engine.step()
        stats = engine.stats()
        if updates or stats != reported:
            reports.send(encode(Step(updates, stats)))
            reported = stats


def _exit_failed(reason: str) -> NoReturn:
    logger.error(reason)
    os._exit(1)


def _exit_with_parent(folder: str) -> None:
    """The kernel closes the parent's end however the parent dies, SIGKILL included."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
