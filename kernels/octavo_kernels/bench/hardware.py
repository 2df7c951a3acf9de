"""Times calls on a device, and measures the two ceilings that bound any of them."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from octavo_kernels import linear

Calls = Sequence[Callable[[], object]]


class Ceilings(NamedTuple):
    device_name: str
    bytes_per_s: float
    flop_per_s: float

    def least_seconds(self, num_bytes: float, flop: float) -> float:
        return max(num_bytes / self.bytes_per_s, flop / self.flop_per_s)


def measure_ceilings(device: str, dtype: torch.dtype) -> Ceilings:
    """Reading far more than the caches hold, and a large matmul held long enough to run hot."""
    on_gpu = device == "cuda"
    side, num_bytes, matmul_repeats = (8192, 2 << 30, 600) if on_gpu else (1024, 256 << 20, 5)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    tall = matrix.repeat(num_bytes // matrix.nbytes, 1)
    if on_gpu:
        name, seconds_per_call = torch.cuda.get_device_name(), gpu_seconds
        read_s = gpu_seconds([lambda: linear(matrix[:1], tall)])
    else:
        name, seconds_per_call = f"CPU, {torch.get_num_threads()} threads", _cpu_seconds
        read_s = _cpu_seconds([tall.view(torch.float32).sum])
    matmul_s = seconds_per_call([lambda: matrix @ matrix.T], matmul_repeats)
    return Ceilings(name, tall.nbytes / read_s, 2 * side**3 / matmul_s)


def gpu_seconds(calls: Calls, repeats: int = 15) -> float:
    """The median time of one call, when all are replayed in turn as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / 1e3 / len(calls)


def _cpu_seconds(calls: Calls, repeats: int = 5) -> float:
    marks = [time.perf_counter()]
    for _ in range(repeats):
        for call in calls:
            call()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(marks)) / len(calls)
