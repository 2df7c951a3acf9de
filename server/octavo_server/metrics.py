"""Prometheus metrics under vLLM's names, so that its dashboards and routers work unchanged.

Everything happens on the event loop, so the counts are plain numbers without locks.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from octavo.messages import EngineInfo, EngineStats, Update

_LABELS = ("model_name", "engine")


def _one_two_five(lowest_power: int, highest_power: int) -> list[float]:
    powers = range(lowest_power, highest_power + 1)
    return [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]


# Finer than 1-2-5 where tokens usually come, so that quantiles mean something.
_TOKEN_GAPS_S = sorted([*_one_two_five(-3, 1), 0.0005, 0.0075, 0.015, 0.03, 0.075, 0.15, 0.3])
_DURATIONS_S = _one_two_five(-3, 3)
_TOKEN_COUNTS = _one_two_five(0, 5)


class Timeline:
    """When things happened to one sequence."""

    __slots__ = ("arrived_at", "first_token_at", "last_token_at", "num_prompt_tokens", "sent_at")

    def __init__(self, arrived_at: float, num_prompt_tokens: int) -> None:
        self.arrived_at = arrived_at
        self.num_prompt_tokens = num_prompt_tokens
        self.sent_at = self.first_token_at = self.last_token_at = time.monotonic()


class _Histogram:
    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, labels: list[str]) -> Metric:
        family = HistogramMetricFamily(f"vllm:{self._name}", self._meaning, labels=_LABELS)
        bounds = [*map(str, self._bounds), "+Inf"]
        family.add_metric(
            labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum
        )
        return family


class Metrics(Collector):
    def __init__(self, model_name: str, info: EngineInfo) -> None:
        self.engine = EngineStats()
        self.num_prompt_tokens = 0
        self.num_output_tokens = 0
        self._labels = [model_name, "0"]
        self._info = info
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._histograms: list[_Histogram] = []
        add = self._add_histogram
        self._first_token = add("time_to_first_token_seconds", "Arrival to first token.")
        self._total = add("e2e_request_latency_seconds", "Arrival to last token.")
        self._queue = add("request_queue_time_seconds", "Wait for the first step.")
        self._prefill = add("request_prefill_time_seconds", "First step to first token.")
        self._decode = add("request_decode_time_seconds", "First token to last token.")
        self._gap = add("inter_token_latency_seconds", "Gap between tokens.", _TOKEN_GAPS_S)
        self._mean_gap = add(
            "request_time_per_output_token_seconds", "A request's mean gap.", _TOKEN_GAPS_S
        )
        self._prompt = add("request_prompt_tokens", "Length of a prompt.", _TOKEN_COUNTS)
        self._output = add("request_generation_tokens", "Length of an answer.", _TOKEN_COUNTS)
        self._longest = add(
            "request_max_num_generation_tokens", "A request's longest answer.", _TOKEN_COUNTS
        )

    def record_update(self, timeline: Timeline, update: Update, now: float) -> None:
        if start := update.start:
            timeline.first_token_at = now
            self.num_prompt_tokens += timeline.num_prompt_tokens
            self._first_token.observe(now - timeline.arrived_at)
            self._queue.observe(start.queued_s)
            self._prefill.observe(max(0.0, now - timeline.sent_at - start.queued_s))
        else:
            self._gap.observe(now - timeline.last_token_at)
        timeline.last_token_at = now
        self.num_output_tokens += update.token is not None

    def record_finish(self, timeline: Timeline, reason: str, num_tokens: int, now: float) -> None:
        self._finished[reason] += 1
        if reason in ("abort", "error"):
            return
        decode_s = now - timeline.first_token_at
        self._total.observe(now - timeline.arrived_at)
        self._decode.observe(decode_s)
        self._prompt.observe(timeline.num_prompt_tokens)
        self._output.observe(num_tokens)
        if num_tokens > 1:
            self._mean_gap.observe(decode_s / (num_tokens - 1))

    def record_longest_choice(self, num_tokens: int) -> None:
        self._longest.observe(num_tokens)

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        engine, gauge, counter = self.engine, GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", engine.num_running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", engine.num_waiting),
            (gauge, "kv_cache_usage_perc", "Share of the KV cache in use.", engine.kv_usage),
            (gauge, "gpu_cache_usage_perc", "Older name of kv_cache_usage_perc.", engine.kv_usage),
            (counter, "prompt_tokens", "Prompt tokens taken in.", self.num_prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", self.num_output_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up.", engine.prefix_query_tokens),
            (counter, "prefix_cache_hits", "Tokens found cached.", engine.prefix_hit_tokens),
            (
                counter,
                "num_preemptions",
                "Sequences put back in the queue.",
                engine.num_preemptions,
            ),
        ):
            family = kind(f"vllm:{name}", meaning, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family

        finished = counter(
            "vllm:request_success", "Sequences that ended.", labels=(*_LABELS, "finished_reason")
        )
        for reason, count in self._finished.items():
            finished.add_metric([*self._labels, reason], count)
        yield finished

        cache = gauge(
            "vllm:cache_config_info", "The KV cache.", labels=("block_size", "num_gpu_blocks")
        )
        cache.add_metric([str(self._info.block_size), str(self._info.num_blocks)], 1)
        yield cache
        yield from (histogram.family(self._labels) for histogram in self._histograms)

    def _add_histogram(
        self, name: str, meaning: str, bounds: list[float] = _DURATIONS_S
    ) -> _Histogram:
        self._histograms.append(_Histogram(name, meaning, bounds))
        return self._histograms[-1]
