"""CUDA graphs of the forward pass, one for each padded batch shape."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from octavo.runner.inputs import BatchShape

_ALWAYS_PADDED = 2048
# Once a step's tokens times a layer's bytes exceed this, the GPU takes longer to compute the layer
# than the host takes to launch it. A graph then gains nothing, and its padding costs time.
_OUTLASTS_LAUNCHES = 6e11
_MAX_DECODE_ONLY = 256  # above it, an idle prefill kernel is not worth a second graph
_MIN_PLANNED = 16


def most_padded(layer_bytes: float) -> int:
    """The tokens up to which a step gains more from a graph than it loses to padding."""
    return max(int(_OUTLASTS_LAUNCHES / layer_bytes), _ALWAYS_PADDED)


def graph_shapes(max_num_seqs: int, max_num_tokens: int, max_padded: int) -> list[BatchShape]:
    """Padded shapes, and the full step, which is the usual one while prompts are waiting."""
    decode_only = _sizes(1, min(max_num_seqs, _MAX_DECODE_ONLY), max_num_seqs)
    planned = _sizes(_MIN_PLANNED, min(max_padded, max_num_tokens), max_num_tokens)
    return [BatchShape(size, False) for size in decode_only] + [
        BatchShape(size, True) for size in planned | {max_num_tokens}
    ]


def _sizes(first: int, covered: int, most: int) -> set[int]:
    sizes = [first]
    while (size := sizes[-1]) < covered:
        # Four sizes for each doubling, and eight where most steps with a prompt fall.
        parts = 8 if 512 <= size < _ALWAYS_PADDED else 4
        spacing = 16 if size < 64 else max((1 << size.bit_length() - 1) // parts, 32)
        sizes.append(size + min(size, spacing))
    return {min(size, most) for size in sizes}


class Graphs:
    def __init__(
        self, forward: Callable[[BatchShape], None], num_seqs: int, num_tokens: int, max_padded: int
    ) -> None:
        self._shapes = sorted(graph_shapes(num_seqs, num_tokens, max_padded))
        self._max_padded = max_padded
        self._graphs = {shape: torch.cuda.CUDAGraph() for shape in self._shapes}
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for shape in reversed(self._shapes):  # the largest sizes the pool that all share
                self._graphs[shape].capture_begin(pool, capture_error_mode="thread_local")
                forward(shape)
                self._graphs[shape].capture_end()

    def pad(self, shape: BatchShape) -> BatchShape | None:
        """The smallest captured shape that can run `shape`, if it is worth the padding."""
        larger = self._shapes[bisect_left(self._shapes, shape) :]
        padded = next(each for each in larger if each.planned >= shape.planned)
        return (
            padded if padded.num_tokens <= max(self._max_padded, shape.num_tokens * 1.03) else None
        )

    def replay(self, shape: BatchShape) -> None:
        self._graphs[shape].replay()
