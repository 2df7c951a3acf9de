"""CUDA graphs, and the padded batch shapes that they are captured for."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from octavo.runner.inputs import BatchShape
from octavo_kernels import unchecked

_ALWAYS_PADDED = 2048
# Once a step's tokens times a layer's bytes exceed this, the GPU takes longer to compute the layer
# than the host takes to launch it. A graph then gains nothing, and its padding costs time.
_OUTLASTS_LAUNCHES = 6e11
_MAX_DECODE_ONLY = 256  # above it, an idle prefill kernel is not worth a second graph
_MIN_PLANNED = 16


def most_padded(layer_bytes: float) -> int:
    """The tokens up to which a step gains more from a graph than it loses to padding."""
    return max(int(_OUTLASTS_LAUNCHES / layer_bytes), _ALWAYS_PADDED)


def graph_shapes(
    max_num_seqs: int, max_num_tokens: int, max_padded: int, num_drafts: int = 0
) -> list[BatchShape]:
    """Padded shapes, and the full step, which is the usual one while prompts are waiting."""
    width = 1 + num_drafts
    most = min(max_num_seqs, max_num_tokens // width) * width
    covered = min(most, _MAX_DECODE_ONLY * min(width, 4))
    decode_only = {size // width * width for size in padded_sizes(1, covered, most)} - {0}
    planned = padded_sizes(_MIN_PLANNED, min(max_padded, max_num_tokens), max_num_tokens)
    return sorted(
        [BatchShape(size, False, num_drafts) for size in decode_only]
        + [BatchShape(size, True, num_drafts) for size in planned | {max_num_tokens}]
    )


def padded_sizes(first: int, covered: int, most: int) -> set[int]:
    sizes = [first]
    while (size := sizes[-1]) < covered:
        # Four sizes for each doubling, and eight where most steps with a prompt fall.
        parts = 8 if 512 <= size < _ALWAYS_PADDED else 4
        spacing = 16 if size < 64 else max((1 << size.bit_length() - 1) // parts, 32)
        sizes.append(size + min(size, spacing))
    return {min(size, most) for size in sizes}


class Padding:
    def __init__(self, shapes: list[list[BatchShape]], max_padded: int) -> None:
        """`shapes` has a list from `graph_shapes` for each number of drafts."""
        self._shapes, self._max_padded = {each[0].num_drafts: each for each in shapes}, max_padded

    def pad(self, shape: BatchShape, has_decodes: bool = True) -> BatchShape | None:
        """The smallest graph's shape that can run `shape`, if it is worth the padding."""
        # Any number of drafts suits prompts alone, and the graphs for the most are always ready.
        shapes = self._shapes[shape.num_drafts if has_decodes else max(self._shapes)]
        larger = shapes[bisect_left(shapes, shape) :]
        padded = next(each for each in larger if each.planned >= shape.planned)
        is_worth_it = padded.num_tokens <= max(self._max_padded, shape.num_tokens * 1.03)
        return padded if is_worth_it else None


class Graphs:
    """Each is known by a function and its argument. They run in turn, and so share memory."""

    def __init__(self) -> None:
        # These arguments' graphs are captured at first use, which takes as long as a plain call.
        self.deferred: set[Hashable] = set()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None  # cuBLAS keeps a workspace for each

    def capture(self, function: Callable[[Any], None], arguments: Iterable[Hashable]) -> None:
        """Give the largest first, which then sizes the pool."""
        for argument in arguments:
            if argument not in self.deferred:
                self._capture(function, argument)

    def run(self, function: Callable[[Any], None], argument: Hashable) -> None:
        """Replays its graph, or calls it if it is to have none."""
        if graph := self._graphs.get((function.__name__, argument)):
            graph.replay()
        elif argument in self.deferred:
            self._capture(function, argument).replay()
        else:
            function(argument)

    def clear(self) -> None:
        self._graphs.clear()
        self.deferred, self._pool = set(), None

    def _capture(self, function: Callable[[Any], None], argument: Hashable) -> torch.cuda.CUDAGraph:
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), unchecked():
            torch.cuda.current_blas_handle()  # Each thread makes its own, which no capture allows.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function(argument)
            finally:  # While a stream captures, the device cannot even be waited for.
                graph.capture_end()
        self._graphs[function.__name__, argument] = graph
        return graph
