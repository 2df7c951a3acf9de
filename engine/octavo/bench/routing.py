"""Counts the experts that a workload's steps read, which only running the model can tell."""

import statistics

from torch import Tensor

from octavo.bench.timing import time_pass
from octavo.bench.workloads import Request
from octavo.layers.experts import routing_log
from octavo.llm import LLM


def share_of_experts_read(
    llm: LLM, requests: list[Request], num_experts: int, *, temperature: float, top_p: float
) -> float | None:
    """The mean over the layers of all decode steps, if any. `llm` must run without CUDA graphs."""
    log: list[Tensor] = []
    token = routing_log.set(log)
    try:
        time_pass(llm, requests, temperature, top_p)
    finally:
        routing_log.reset(token)
    decodes = [ids.cpu() for ids in log if len(ids) <= len(requests)]
    counts = [len(ids[ids < num_experts].unique()) for ids in decodes]  # but not the shared one
    return statistics.fmean(counts) / num_experts if counts else None
