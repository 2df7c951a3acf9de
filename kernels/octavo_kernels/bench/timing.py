"""Lists the cases, and times one on the GPU."""

import math
from collections.abc import Iterator
from itertools import cycle, islice

import torch

from octavo_kernels import overlapped_launches
from octavo_kernels.bench.cases import packed, paged, projections, sampling, streaming
from octavo_kernels.bench.cases.case import Case
from octavo_kernels.bench.hardware import gpu_seconds

_CALLS_IN_GRAPH = 8
_LONG_CALL_FLOP = 1e11  # two such calls are enough to hide the cost of replaying the graph
_COLD_BYTES = 400e6  # inputs are used in turn, and this many are not found in the L2 cache


def cases() -> Iterator[Case]:
    for module in (paged, projections, streaming, sampling, packed):
        yield from module.cases()


def time_case(case: Case) -> float:
    """The seconds that one call takes."""
    count = 2 if case.flop > _LONG_CALL_FLOP else _CALLS_IN_GRAPH
    distinct = min(max(math.ceil(_COLD_BYTES / case.num_bytes), 2), count)
    calls = [case.prepare() for _ in range(distinct)]
    torch.cuda.synchronize()
    with overlapped_launches():
        return gpu_seconds(list(islice(cycle(calls), count)))
