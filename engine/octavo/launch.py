"""Starts an engine, on one device or several. This module imports torch as late as it can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from octavo.errors import StartupError
from octavo.logs import prefix_log
from octavo.options import EngineOptions

if TYPE_CHECKING:
    from octavo.distributed.rendezvous import Rendezvous
    from octavo.engine import Engine
    from octavo.loading.checkpoint import Checkpoint
    from octavo.pooling.encoder_engine import EncoderEngine
    from octavo.startup.build import Started

    AnyEngine = Engine | EncoderEngine


def launch_engine(options: EngineOptions) -> AnyEngine:
    if options.data_parallel_size > 1:
        prefix_log(f"Engine {options.data_parallel_rank}: ")
    if options.tensor_parallel_size > 1:
        return _launch_with_workers(options)
    from octavo.distributed.rendezvous import Rendezvous
    from octavo.engine import Engine
    from octavo.loading.checkpoint import Checkpoint
    from octavo.loading.config import is_encoder

    if is_encoder(checkpoint := Checkpoint.of(options)):
        from octavo.startup.encoder import start_encoder

        return start_encoder(checkpoint, options)
    return Engine(*_start(options, Rendezvous(), checkpoint))


def _launch_with_workers(options: EngineOptions) -> Engine:
    from octavo.workers.pool import WorkerPool

    workers = WorkerPool(options)  # they import torch while this process does
    with workers.watched(StartupError):
        from octavo.engine import Engine
        from octavo.workers.executor import TensorParallelExecutor

        scheduler, runner, info = _start(options, workers)
        workers.minimum()  # returns once they are ready too
        return Engine(scheduler, TensorParallelExecutor(runner, workers), info)


def _start(
    options: EngineOptions, ranks: Rendezvous, checkpoint: Checkpoint | None = None
) -> Started:
    """Starts rank 0, the only one whose logprobs are read."""
    from octavo.runner.logprobs import Scorer
    from octavo.startup.build import start

    scheduler, runner, info = start(options, ranks, checkpoint)
    runner.sampler.scorer = Scorer(options.logprobs_mode)
    return scheduler, runner, info
