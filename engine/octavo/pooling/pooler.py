"""From the hidden states of packed sequences to one vector each. Nothing here waits for the device.

Every mode is a sum or a maximum over some range of a sequence's positions. So a prompt that comes
in chunks is reduced a chunk at a time, and the parts are combined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.pooling.modules import Mode
from octavo.runner.transfer import download, upload

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
}


@dataclass
class HeadLayer:
    """A projection after pooling, in float32."""

    weight: Tensor
    bias: Tensor | None
    activation: str = "identity"
    shortcut: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        out = _ACTIVATIONS[self.activation](F.linear(x, self.weight, self.bias))
        return out + self.shortcut(x) if self.shortcut else out


class Spans(NamedTuple):
    """The sequences or chunks of a step, in the order of their rows."""

    starts: np.ndarray  # These three are positions in the prompt.
    ends: np.ndarray
    first_pooled: np.ndarray
    is_last: np.ndarray  # whether it ends its prompt

    @property
    def row_shifts(self) -> np.ndarray:
        """For each span, a token's row in the step less its position."""
        return (self.ends - self.starts).cumsum() - self.ends

    def pooled_range(self, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
        """The positions that count, within these spans and any before them."""
        if mode == "lasttoken":
            return self.ends - self.is_last, self.ends
        # A text that is all instruction is pooled at its last token.
        first = np.minimum(self.first_pooled, self.ends - self.is_last)
        return first, np.minimum(first + 1, self.ends) if mode == "cls" else self.ends


class Pooler:
    def __init__(self, modes: Sequence[Mode], head: Sequence[HeadLayer]) -> None:
        self.modes, self._head = modes, head

    def reduce(self, states: Tensor, spans: Spans) -> list[Tensor]:
        """For each mode, float32 [spans, hidden size]."""
        return [_reduce(mode, states, spans) for mode in self.modes]

    def finish(self, totals: Sequence[Tensor], spans: Spans) -> Tensor:
        """The vectors, from what `reduce` gave for whole prompts."""
        parts = [_scaled(*each, spans) for each in zip(self.modes, totals, strict=True)]
        vectors = torch.cat(parts, 1)
        for layer in self._head:
            vectors = layer(vectors)
        return vectors


class PendingVectors:
    """Vectors on their way to the host."""

    def __init__(self, vectors: Tensor) -> None:
        self._vectors, self._done = download(vectors), None
        if vectors.is_cuda:
            self._done = torch.cuda.Event()
            self._done.record()

    def wait(self) -> list[bytes | None]:
        """None stands for a vector that is not finite."""
        if self._done is not None:
            self._done.synchronize()
        rows = self._vectors.numpy()
        are_finite = np.isfinite(rows).all(1).tolist()
        return [row.tobytes() if ok else None for row, ok in zip(rows, are_finite, strict=True)]


def _reduce(mode: Mode, states: Tensor, spans: Spans) -> Tensor:
    device, shifts = states.device, spans.row_shifts
    first, end = (each.clip(spans.starts, spans.ends) + shifts for each in spans.pooled_range(mode))
    if mode in ("cls", "lasttoken"):
        rows = states.index_select(0, upload(first.clip(max=len(states) - 1), device)).float()
        return rows if (first < end).all() else rows.where(upload(first < end, device)[:, None], 0)
    values = states.float()
    if mode == "weightedmean":
        positions = np.arange(len(states)) - shifts.repeat(spans.ends - spans.starts)
        values = values * upload((positions + 1).astype(np.float32), device)[:, None]
    # Every other segment is a gap between two ranges. `unsafe` skips checks that would wait.
    offsets = upload(np.concatenate([[0], np.stack([first, end], 1).ravel()]), device)
    kind = "max" if mode == "max" else "sum"
    return torch.segment_reduce(values, kind, offsets=offsets, unsafe=True)[1::2]


def _scaled(mode: Mode, total: Tensor, spans: Spans) -> Tensor:
    first, end = spans.pooled_range(mode)
    count = (end - first).clip(min=1)  # It is 0 only for a chunk, whose vector is not used.
    match mode:
        case "mean":
            divisor = count
        case "mean_sqrt_len_tokens":
            divisor = np.sqrt(count)
        case "weightedmean":
            divisor = count * (first + 1 + end) / 2
        case _:
            return total
    return total / upload(divisor.astype(np.float32), total.device)[:, None]
