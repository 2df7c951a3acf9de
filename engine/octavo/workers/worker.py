"""A worker: the process of a rank after the first. Its standard input is its channel to rank 0.

It starts as rank 0 does, and then runs each step that it is sent. It joins in the logits, but the
tokens that count are rank 0's, which reach it on the device.
"""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import msgspec

from octavo.child_options import unpack_options
from octavo.children import (
    die_with_parent,
    freeze_objects,
    import_torch_and_triton,
    keep_terminal_output,
)
from octavo.distributed.rendezvous import Rendezvous
from octavo.distributed.shard import Shard
from octavo.errors import InvalidRequest, StartupError
from octavo.options import EngineOptions
from octavo.scheduling.output import SchedulerOutput
from octavo.workers.steps import StepDecoder

if TYPE_CHECKING:
    import torch


class RankZeroLink(Rendezvous):
    """A worker's end of its channel to the `WorkerPool`."""

    def __init__(self, channel: Connection, rank: int, num_ranks: int) -> None:
        self._channel, self.rank, self.num_ranks = channel, rank, num_ranks

    def join(self, device: torch.device) -> Shard:
        from octavo.distributed.group import Group

        self.minimum()
        group = Group(os.fsdecode(self._channel.recv_bytes()), self.rank, self.num_ranks, device)
        self.minimum()
        return Shard(self.rank, self.num_ranks, group)

    def minimum(self, *values: int) -> list[int]:
        self._channel.send_bytes(msgspec.msgpack.encode(values))
        return msgspec.msgpack.decode(self._channel.recv_bytes(), type=list[int])


def run_worker(rank: int, options: EngineOptions, channel: Connection) -> None:
    """Returns when either side has failed or ended."""
    try:
        from octavo.startup.build import start

        link, steps = RankZeroLink(channel, rank, options.tensor_parallel_size), StepDecoder()
        _, runner, _, residence = start(options, link)
        freeze_objects()
        link.minimum()
        while True:
            if isinstance(sent := steps.decode(channel.recv_bytes()), SchedulerOutput):
                runner.forward(sent)
                runner.sample(None)
            else:
                with suppress(InvalidRequest):  # Rank 0 reports it.
                    residence.apply(sent)
            del sent  # It may hold a batch of weights.
    except Exception as error:
        words = str(error) if isinstance(error, StartupError) else traceback.format_exc().strip()
        with suppress(OSError):
            channel.send_bytes(msgspec.msgpack.encode(words.encode(errors="replace").decode()))


def main(parent_id: str, rank: str, options_json: str) -> None:
    die_with_parent(int(parent_id))
    keep_terminal_output()
    options = unpack_options(options_json)
    import_torch_and_triton()
    run_worker(int(rank), options, Connection(sys.stdin.fileno()))
    os._exit(1)  # an orderly exit would wait for collectives that never end


if __name__ == "__main__":
    main(*sys.argv[1:])
