"""The adapters of one projection, as the kernels read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor

RANK_RUN = 16  # the shortest sum that tensor cores take


class LoraWeights(NamedTuple):
    """Each slot adds B @ A @ x to a projection, whose outputs may be several parts side by side.

    Each part has its own A. Work follows a slot's rank, and nothing past that rank is read.
    """

    a: Tensor  # [slots, parts * max rank, in]: part p has the rows from p * rank on
    b: Tensor  # [slots, out, max rank]
    ranks: Tensor  # int32 [slots], in multiples of `RANK_RUN`
    widths: tuple[int, ...]  # of the parts

    @classmethod
    def empty(
        cls,
        num_slots: int,
        max_rank: int,
        in_width: int,
        widths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> LoraWeights:
        rank = _padded(max_rank)
        return cls(
            torch.empty(num_slots, len(widths) * rank, in_width, dtype=dtype, device=device),
            torch.empty(num_slots, sum(widths), rank, dtype=dtype, device=device),
            torch.zeros(num_slots, dtype=torch.int32, device=device),
            tuple(widths),
        )

    def fill(self, slot: int, parts: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """Each part is A [rank, in] and a scaled B [width, rank], or None to leave it unadapted."""
        self._check_parts(parts)
        ranks = [len(part[0]) if part else 0 for part in parts]
        self.ranks[slot].fill_(rank := _padded(max(ranks)))
        if not rank:
            return
        a, b = self.a[slot, : len(parts) * rank], self.b[slot, :, :rank]
        if min(ranks) < rank:
            a.zero_(), b.zero_()
        for part, rows, outputs in zip(parts, a.split(rank), b.split(self.widths), strict=True):
            if part:
                rows[: len(part[0])].copy_(part[0], non_blocking=True)
                outputs[:, : len(part[0])].copy_(part[1], non_blocking=True)

    def _check_parts(self, parts: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        if len(parts) != len(self.widths):
            raise ValueError(f"parts must number {len(self.widths)}, not {len(parts)}")
        in_width, max_rank = self.a.size(2), self.b.size(2)
        for index, (part, width) in enumerate(zip(parts, self.widths, strict=True)):
            if part is None:
                continue
            rank, shapes = len(part[0]), [list(each.shape) for each in part]
            if rank > max_rank or shapes != [[rank, in_width], [width, rank]]:
                raise ValueError(
                    f"parts[{index}] must be [rank, {in_width}] and [{width}, rank] with a rank "
                    f"of at most {max_rank}, not {shapes}"
                )

    def check(self, in_width: int | None, out_width: int | None, device: torch.device) -> None:
        num_slots, _, rank = self.b.shape
        if rank % RANK_RUN or sum(self.widths) != self.b.size(1):
            raise ValueError(f"weights.b must be [slots, sum of widths, a multiple of {RANK_RUN}]")
        shape = num_slots, len(self.widths) * rank, in_width
        check_tensor("weights.a", self.a, shape, self.b.dtype, device)
        check_tensor("weights.b", self.b, (num_slots, out_width, rank), self.b.dtype, device)
        check_tensor("weights.ranks", self.ranks, (num_slots,), torch.int32, device)


def _padded(rank: int) -> int:
    return launching.ceil_div(rank, RANK_RUN) * RANK_RUN
