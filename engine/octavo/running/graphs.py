"""CUDA graphs of the forward pass, one for each padded batch shape."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.running.inputs import BatchShape

# Past the largest, a step outlasts its launches even for a small model.
_SIZES = [
    1,
    2,
    4,
    8,
    *range(16, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2049, 128),
]
_MAX_DECODE_ONLY = 256  # above it, an idle prefill kernel is not worth a second graph
_MIN_PLANNED = 16


def graph_shapes(max_num_seqs: int, max_num_tokens: int) -> list[BatchShape]:
    def covering(limit: int) -> list[int]:
        return sorted(
            {min(size, max_num_tokens) for size in _SIZES[: bisect_left(_SIZES, limit) + 1]}
        )

    decode_only = covering(min(max_num_seqs, _MAX_DECODE_ONLY))
    planned = [
        size for size in covering(max_num_tokens) if size >= min(_MIN_PLANNED, max_num_tokens)
    ]
    return [BatchShape(size, False) for size in decode_only] + [
        BatchShape(size, True) for size in planned
    ]


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[BatchShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._shapes: list[BatchShape] = []

    def capture(self, shapes: list[BatchShape], forward: Callable[[BatchShape], Tensor]) -> None:
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for shape in sorted(shapes, reverse=True):  # the largest sizes the pool that all share
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                hidden = forward(shape)
                graph.capture_end()
                self._graphs[shape] = graph, hidden
        self._shapes = sorted(self._graphs)

    def pad(self, shape: BatchShape) -> BatchShape | None:
        """The smallest captured shape that can run `shape`."""
        for padded in self._shapes[bisect_left(self._shapes, shape) :]:
            if padded.planned >= shape.planned:
                return padded
        return None

    def replay(self, shape: BatchShape) -> Tensor:
        """The hidden states, which last until the next replay."""
        graph, hidden = self._graphs[shape]
        graph.replay()
        return hidden
