"""A job's life. Whatever can be wrong with its files is found before the model loads."""

import asyncio
import gc
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import FrameType

import uvloop

from octavo.errors import EngineDeadError, StartupError
from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.process.replicas import Replicas
from octavo_server.batch.fingerprint import fingerprint
from octavo_server.batch.ledger import Ledger
from octavo_server.batch.lines import Answer, Request, error_of, read_request, write_result
from octavo_server.batch.output import Output, check_apart, open_output
from octavo_server.batch.progress import Tally
from octavo_server.batch.runner import Runner
from octavo_server.batch.source import read_lines, shown
from octavo_server.lifecycle import wind_up
from octavo_server.service import Service
from octavo_server.settings import Settings


def run_job(source: str, target: str, options: EngineOptions, settings: Settings) -> None:
    """Returns if every line has a result, and not all of those are failures."""
    check_apart(source, target)
    try:
        with closing(Ledger()) as ledger:
            _read_input(source, ledger)
            model = fingerprint(options, settings)
            with open_output(target, ledger, model) as output:
                if output.num_kept:
                    logger.info("Resuming: %d of %d are done", output.num_kept, ledger.num_requests)
                if output.num_kept < ledger.num_requests:
                    _answer_rest(ledger, output, model, options, settings)
                else:
                    output.finish()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror or error}.") from None
    except sqlite3.OperationalError as error:
        message = f"The job's temporary file failed ({error}): set TMPDIR to a folder with room."
        raise StartupError(message) from None


def _read_input(source: str, ledger: Ledger) -> None:
    first, has_requests = None, False
    for number, text in read_lines(source):
        ledger.add(request := read_request(number, text))
        first = first or request
        has_requests = has_requests or not request.problem
    if first is None:
        raise StartupError(f"{shown(source)} is empty.")
    if not has_requests:
        problem = f"Line {first.number}: {first.problem}"
        raise StartupError(f"{shown(source)} has no line that is a valid request. {problem}")


def _answer_rest(
    ledger: Ledger, output: Output, model: str, options: EngineOptions, settings: Settings
) -> None:
    if options.seed is not None and options.load_format != "dummy":
        # Or a resumed job would draw the same seeds again, and repeat its first answers.
        options = replace(options, seed=options.seed + output.num_kept)
    with Replicas(options) as engines:
        service = Service(engines, options, settings)

        def record(request: Request, answer: Answer) -> None:
            output.write(request.number, write_result(model, request, answer))
            tally.count(error_of(request, answer))

        runner = Runner(service, record)
        gc.freeze()  # or each full collection would walk every imported module
        tally = Tally(ledger.num_requests, output.num_kept, service.metrics)
        try:
            if number := uvloop.run(_run_until_signal(runner, ledger, tally)):
                raise SystemExit(128 + number)
            summary = tally.summary()
        except BaseException as error:
            logger.info("Stopped: %s", tally.summary())
            if output.can_resume:
                logger.info("The same command resumes the job.")
            if isinstance(error, EngineDeadError):
                raise SystemExit(f"octavo: {error}") from None
            raise
        finally:
            wind_up(service)
    output.finish()
    logger.info("Finished: %s", summary)
    if not (output.num_kept or tally.num_answered):
        raise SystemExit("octavo: Every line has failed.")


async def _run_until_signal(runner: Runner, ledger: Ledger, tally: Tally) -> int | None:
    """Returns the signal, if one has ended the run."""
    running = asyncio.create_task(runner.run(ledger.unanswered()))
    showing = asyncio.create_task(tally.show())
    received = None

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal received
        received = number
        signal.signal(number, signal.SIG_DFL)  # for a job that waits on a full pipe
        running.get_loop().call_soon_threadsafe(running.cancel)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        await asyncio.wait([running])
    finally:
        showing.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
    if not running.cancelled():
        running.result()
    return received
