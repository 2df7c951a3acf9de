"""`octavo bench kernels`: each kernel at a real model's sizes, beside the hardware's limit."""

import argparse
import math
from collections.abc import Iterator
from itertools import cycle, islice

import torch

from octavo_kernels import overlapped_launches
from octavo_server.bench.cases import packed, paged, projections, sampling, streaming
from octavo_server.bench.cases.case import Case
from octavo_server.bench.errors import BenchError
from octavo_server.bench.hardware import gpu_seconds, measure_ceilings
from octavo_server.bench.results import Result, report

_CALLS = 8  # in a graph, unless they are long
_COLD_BYTES = 400e6  # inputs are used in turn, and this many are not found in the L2 cache


def main(args: argparse.Namespace) -> None:
    words = [word.lower() for word in args.match]
    if not torch.cuda.is_available():
        raise BenchError("the kernels need a CUDA GPU. On a CPU, try `octavo bench engine`.")
    timed = [
        (case.name, case.num_bytes, case.flop, time_case(case))
        for case in cases()
        if any(word in case.name.lower() for word in words)
    ]
    if not timed:
        raise BenchError(f"no case has {' or '.join(map(repr, args.match))} in its name.")
    ceilings = measure_ceilings("cuda", torch.bfloat16)  # last, as it leaves the card hot
    results = []
    for name, num_bytes, flop, seconds in timed:
        least = ceilings.least_seconds(num_bytes, flop)
        results.append(Result(name, seconds * 1e6, "µs", least * 1e6, least / seconds))
    report(results, ceilings, args.result_filename)


def cases() -> Iterator[Case]:
    for module in (paged, projections, streaming, sampling, packed):
        yield from module.cases()


def time_case(case: Case) -> float:
    count = 2 if case.flop > 1e11 else _CALLS
    distinct = min(max(math.ceil(_COLD_BYTES / case.num_bytes), 2), count)
    calls = [case.prepare() for _ in range(distinct)]
    torch.cuda.synchronize()
    with overlapped_launches():
        return gpu_seconds(list(islice(cycle(calls), count)))
