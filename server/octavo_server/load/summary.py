"""Turns what was recorded at one load into statistics."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np

from octavo_server.load.client import DraftCounts
from octavo_server.load.results import Distribution, Load, Point
from octavo_server.load.stream import Outcome
from octavo_server.load.traffic import Recording

_BUSY_CPU_SHARE = 0.85
_NOTICEABLE_LAG_MS = 20.0


def summarize(load: Load, recording: Recording, limits_ms: Mapping[str, float]) -> Point:
    outcomes, duration_s = recording.outcomes, recording.duration_s
    served = [outcome for outcome in outcomes if outcome.failure is None]
    failures = Counter(outcome.failure for outcome in outcomes if outcome.failure is not None)
    latencies = [_latencies_ms(outcome) for outcome in served]
    num_good = sum(_meets_limits(latency, limits_ms) for latency in latencies)
    output_tokens = sum(outcome.output_tokens for outcome in served)
    cached = [outcome.cached_tokens for outcome in served if outcome.cached_tokens is not None]
    cpu_share = recording.client_cpu_s / duration_s
    lag_ms = distribution(lag_s * 1e3 for lag_s in recording.client_lags_s)

    def across_requests(name: str) -> Distribution | None:
        return distribution(latency[name] for latency in latencies if name in latency)

    return Point(
        load=load,
        duration_s=duration_s,
        num_served=len(served),
        failures=dict(failures.most_common()),
        input_tokens=sum(outcome.input_tokens for outcome in served),
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        requests_per_s=len(served) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        good_requests_per_s=num_good / duration_s if limits_ms else None,
        good_share=num_good / len(outcomes) if limits_ms else None,
        ttft_ms=across_requests("ttft"),
        tpot_ms=across_requests("tpot"),
        itl_ms=distribution(
            (later - earlier) * 1e3
            for outcome in served
            for earlier, later in pairwise(outcome.token_times)
        ),
        e2el_ms=across_requests("e2el"),
        client_cpu_share=cpu_share,
        client_lag_ms=lag_ms,
        warnings=_warnings(served, cpu_share, lag_ms),
    )


def accepted_length(before: DraftCounts | None, after: DraftCounts | None) -> float | None:
    """The mean tokens of a step with drafts, between two readings of the server's metrics."""
    if before is None or after is None or after.num_verified <= before.num_verified:
        return None
    num_accepted = after.num_accepted - before.num_accepted
    return 1 + num_accepted / (after.num_verified - before.num_verified)


def distribution(values: Iterable[float]) -> Distribution | None:
    """Percentiles interpolate between the two nearest values. None if there are no values."""
    array = np.fromiter(values, dtype=float)
    if not array.size:
        return None
    p50, p90, p99 = np.percentile(array, [50, 90, 99]).tolist()
    return Distribution(float(array.mean()), p50, p90, p99, float(array.max()))


def _latencies_ms(outcome: Outcome) -> dict[str, float]:
    ttft = (outcome.token_times[0] - outcome.planned_at) * 1e3
    e2el = (outcome.ended_at - outcome.planned_at) * 1e3
    latencies = {"ttft": ttft, "e2el": e2el}
    if outcome.output_tokens > 1:
        latencies["tpot"] = (e2el - ttft) / (outcome.output_tokens - 1)
    return latencies


def _meets_limits(latencies_ms: Mapping[str, float], limits_ms: Mapping[str, float]) -> bool:
    return all(latencies_ms.get(name, 0.0) <= limit for name, limit in limits_ms.items())


def _warnings(served: list[Outcome], cpu_share: float, lag_ms: Distribution | None) -> list[str]:
    warnings = []
    if cpu_share > _BUSY_CPU_SHARE:
        warnings.append(
            f"the client was the bottleneck: it used {cpu_share:.0%} of its one core, "
            "so the server may be faster than shown"
        )
    elif lag_ms is not None and lag_ms.p99 > _NOTICEABLE_LAG_MS:
        warnings.append(
            f"the client was the bottleneck at times: it ran {lag_ms.p99:.0f} ms late (p99), "
            "and the latencies include that"
        )
    if num_cut_short := sum(outcome.cut_short for outcome in served):
        warnings.append(
            f"{num_cut_short} of {len(served)} replies were shorter than asked: "
            "the server overlooks ignore_eos, or its context is too small"
        )
    return warnings
