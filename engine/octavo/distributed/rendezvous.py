"""What a start needs of the other ranks. `octavo.workers` has the cases in which there are any."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from octavo.distributed.shard import ALONE, Shard

if TYPE_CHECKING:
    import torch


class Rendezvous:
    """Every rank makes the same calls, in the same order."""

    rank, num_ranks = 0, 1

    def join(self, device: torch.device) -> Shard:
        """Connect the ranks' devices."""
        return ALONE

    def minimum(self, *values: int) -> list[int]:
        """Wait for all ranks, and return the smallest that any gave for each value."""
        return list(values)

    def before_disconnect(self, release: Callable[[], None]) -> None:
        """Have `release` called, from any thread, before the devices are disconnected."""
