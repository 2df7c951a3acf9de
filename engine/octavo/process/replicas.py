"""The engines behind one front end: one for each data-parallel rank, each with the whole model."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from msgspec import structs

from octavo.options import EngineOptions
from octavo.process.client import EngineProcess
from octavo.process.wire import Command, Step
from octavo.reports import EngineInfo

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# These depend on an engine's device and on its free memory.
_LIMITS = ("max_model_len", "max_num_seqs", "num_blocks", "max_drafts", "max_image_tokens")


class Replicas:
    """Starts the processes and returns at once. They live and fail as one."""

    def __init__(self, options: EngineOptions) -> None:
        self.processes: list[EngineProcess] = []  # by rank
        self.infos: list[EngineInfo] = []  # likewise, once they have started
        with ExitStack() as stack:
            for rank in range(options.data_parallel_size):
                own = replace(options, data_parallel_rank=rank)
                self.processes.append(stack.enter_context(EngineProcess(own, _own_gpus(own))))
            stack.pop_all()

    def __enter__(self) -> "Replicas":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        """Returns once their memory is free."""
        self._kill_at_once()
        for process in self.processes:
            process.wait_until_dead()

    def close(self) -> None:
        self._kill_at_once()
        for process in self.processes:
            process.close()

    def wait_until_started(self) -> EngineInfo:
        """Returns the limits that hold for every engine."""
        # The first is heard first, as it alone can tell that there are too few GPUs.
        self.infos = [process.wait_until_started() for process in self.processes]
        least = {name: min(getattr(info, name) for info in self.infos) for name in _LIMITS}
        return structs.replace(self.infos[0], **least)

    def send_to_all(self, command: Command) -> None:
        for process in self.processes:
            process.send(command)

    async def listen(self, on_step: Callable[[int, Step], None]) -> None:
        """Gives `on_step` each engine's rank and steps, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for rank, process in enumerate(self.processes):
                group.create_task(process.listen(partial(on_step, rank)))

    def describe_stall(self) -> str | None:
        """None, unless an engine has been silent for the timeout of `wait_until_failed`."""
        return next(filter(None, (process.describe_stall() for process in self.processes)), None)

    async def wait_until_failed(self, timeout_s: float, device: str) -> str:
        """Returns a clause that says how one failed. By then all have been killed."""
        async with asyncio.TaskGroup() as group:
            watches = [
                group.create_task(process.wait_until_failed(timeout_s, device))
                for process in self.processes
            ]
            failed, well = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
            for watch in well:
                watch.cancel()
        self._kill_at_once()
        return failed.pop().result()

    def _kill_at_once(self) -> None:
        for process in self.processes:
            process.kill()


def _own_gpus(options: EngineOptions) -> dict[str, str]:
    """The environment in which an engine's GPUs are the first, so that it never touches another's.

    The first engine sees them all, and counts them: the front end has no PyTorch to do it with.
    """
    if not (first := options.data_parallel_rank * options.tensor_parallel_size):
        return {}
    listed = os.environ.get(_VISIBLE_GPUS)
    gpus = list(map(str, range(options.num_devices))) if listed is None else listed.split(",")
    return {_VISIBLE_GPUS: ",".join(gpus[first : first + options.tensor_parallel_size])}
