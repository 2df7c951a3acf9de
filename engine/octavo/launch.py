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
    from octavo.workers.pool import WorkerPool

    AnyEngine = Engine | EncoderEngine


def launch_engine(options: EngineOptions) -> AnyEngine:
    if options.data_parallel_size > 1:
        prefix_log(f"Engine {options.data_parallel_rank}: ")
    if options.tensor_parallel_size > 1:
        return _launch_with_workers(options)
    from octavo.distributed.rendezvous import Rendezvous
    from octavo.loading.checkpoint import Checkpoint
    from octavo.loading.config import is_encoder

    if is_encoder(checkpoint := Checkpoint.of(options)):
        from octavo.startup.encoder import start_encoder

        return start_encoder(checkpoint, options)
    return _start(options, Rendezvous(), checkpoint)


def _launch_with_workers(options: EngineOptions) -> Engine:
    from octavo.workers.pool import WorkerPool

    workers = WorkerPool(options)  # they import torch while this process does
    with workers.watched(StartupError):
        return _start(options, workers, workers=workers)


def _start(
    options: EngineOptions,
    ranks: Rendezvous,
    checkpoint: Checkpoint | None = None,
    workers: WorkerPool | None = None,
) -> Engine:
    """Starts rank 0, the only one whose logprobs are read."""
    from octavo.control.control import Control
    from octavo.engine import Engine
    from octavo.runner.logprobs import Scorer
    from octavo.startup.build import start

    scheduler, runner, info, residence = start(options, ranks, checkpoint)
    runner.sampler.scorer = Scorer(options.logprobs_mode)
    if workers is None:
        engine, on_all_ranks = Engine(scheduler, runner, info), None
    else:
        from octavo.workers.executor import TensorParallelExecutor

        workers.minimum()  # returns once they are ready too
        executor = TensorParallelExecutor(runner, residence, workers)
        engine, on_all_ranks = Engine(scheduler, executor, info), executor.apply
    engine.control = Control(residence, scheduler.reset_prefix_cache, on_all_ranks)
    return engine
