"""`octavo bench kernels`: each kernel at a real model's sizes, beside the hardware's limit."""

import argparse

import torch

from octavo.bench import BenchError
from octavo_kernels.bench.hardware import measure_ceilings
from octavo_kernels.bench.timing import cases, time_case
from octavo_server.commands.bench.report import Result, report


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
    # The ceilings are measured last, because that leaves the card hot.
    ceilings = measure_ceilings("cuda", torch.bfloat16)
    results = []
    for name, num_bytes, flop, seconds in timed:
        least = ceilings.least_seconds(num_bytes, flop)
        results.append(Result(name, seconds * 1e6, "µs", least * 1e6, least / seconds))
    report(results, ceilings, args.result_filename)
