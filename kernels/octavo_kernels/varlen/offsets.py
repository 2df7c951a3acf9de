"""Where each sequence lies among packed tokens, checked once on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.type_checks import checks_classes

_TILE_SIZES = (16, 32, 64, 128)


class Offsets:
    """Sequence b owns rows `offsets[b]` to `offsets[b + 1] - 1`, and may be empty.

    `offsets` (`cu_seqlens` elsewhere) is on the host. Build this once for a batch and give it to
    every layer: calls then need nothing more from the host, and never wait for `device`.
    """

    @checks_classes
    def __init__(
        self, offsets: Sequence[int] | np.ndarray | Tensor, device: torch.device | str = "cpu"
    ) -> None:
        if isinstance(offsets, Tensor) and offsets.device.type != "cpu":
            raise ValueError(f"offsets must be on the host to be checked, not on {offsets.device}")
        bounds = np.asarray(offsets)
        if bounds.ndim != 1 or not len(bounds) or bounds.dtype.kind not in "iu":
            raise ValueError("offsets must be a list of integers, one more than the sequences")
        if bounds[0] != 0:
            raise ValueError(f"offsets must start at 0, not {bounds[0]}")
        if (bounds[1:] < bounds[:-1]).any():
            raise ValueError("offsets must not decrease")
        if bounds[-1] > 2**30:
            raise ValueError(f"offsets must end at 2**30 or less, not {bounds[-1]}")
        lengths = np.diff(bounds.astype(np.int64))
        self.lengths: list[int] = lengths.tolist()
        self.num_tokens = int(bounds[-1])
        self.tensor = _upload(bounds, device)
        self.tiles = {size: _upload(_list_tiles(lengths, size), device) for size in _TILE_SIZES}

    @classmethod
    @checks_classes
    def from_lengths(cls, lengths: Iterable[int], device: torch.device | str = "cpu") -> Offsets:
        return cls([0, *accumulate(lengths)], device)


def _list_tiles(lengths: np.ndarray, size: int) -> np.ndarray:
    """[tiles, 2]: a sequence, and a tile's place in it. The longest go first, to end evenly."""
    order = np.argsort(-lengths, kind="stable")
    counts = -(-lengths[order] // size)
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.stack([np.repeat(order, counts), places], 1)


def _upload(values: np.ndarray, device: torch.device | str) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.int32))
    if torch.device(device).type == "cuda":  # A copy from pageable memory may wait for the device.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
