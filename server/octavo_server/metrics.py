"""Prometheus metrics under vLLM's names, so that its dashboards and routers work unchanged.

Everything happens on the event loop, so the counts are plain numbers: prometheus-client's own
counters would take a lock for every token. The library collects them at a scrape and writes the
text.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from octavo.control.calls import Outcome
from octavo.dispatch.stats import StatLogger, Timeline
from octavo.messages import Update
from octavo.reports import DraftStats, EngineInfo, EngineStats, HostStats

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_Labels = dict[str, str]
_AdaptersInUse = Callable[[], tuple[set[str], set[str]]]


def _one_two_five(lowest_power: int, highest_power: int) -> list[float]:
    powers = range(lowest_power, highest_power + 1)
    return [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]


# Finer than 1-2-5 where tokens usually come, so that quantiles mean something.
_TOKEN_GAPS_S = sorted([*_one_two_five(-3, 1), 0.0005, 0.0075, 0.015, 0.03, 0.075, 0.15, 0.3])
_DURATIONS_S = _one_two_five(-3, 3)
_TOKEN_COUNTS = _one_two_five(0, 5)
_SLEEP_STATES = "awake", "weights_offloaded", "discard_all"  # by level


class _Families(list[Metric]):
    """What `generate_latest` takes."""

    def collect(self) -> Iterable[Metric]:
        return self


class _Histogram:
    def __init__(self, name: str, meaning: str, bounds: list[float], labels: _Labels) -> None:
        self._name, self._meaning, self._bounds, self._labels = name, meaning, bounds, labels
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._text = b""
        self._counts_in_text: list[int] = []

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Metric:
        family = HistogramMetricFamily(f"vllm:{self._name}", self._meaning, labels=[*self._labels])
        names = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        family.add_metric([*self._labels.values()], buckets, self._sum)
        return family

    def render(self) -> bytes:
        """Routers scrape every 50 ms, and the histograms are most of that work. Few change so
        often, so the text is kept."""
        if self._counts_in_text != self._counts:
            self._counts_in_text = self._counts.copy()
            self._text = generate_latest(_Families([self.collect()]))
        return self._text


class Metrics(StatLogger):
    """Those of one engine."""

    def __init__(self, model_name: str, info: EngineInfo, rank: int = 0) -> None:
        self.engine = EngineStats()
        self.num_prompt_tokens = 0
        self.num_output_tokens = 0
        self._labels = {"engine": str(rank), "model_name": model_name}
        self._info, self._sleep_state = info, _SLEEP_STATES[0]
        self._adapters: tuple[int, _AdaptersInUse] | None = None
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.histograms: list[_Histogram] = []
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

    def watch_adapters(self, max_loras: int, in_use: _AdaptersInUse) -> None:
        """`in_use` gives the names of the running ones and of the waiting ones."""
        self._adapters = max_loras, in_use

    def record_step(self, stats: EngineStats) -> None:
        self.engine = stats

    def record_outcome(self, outcome: Outcome) -> None:
        self._sleep_state = _SLEEP_STATES[outcome.level]

    def record_update(self, timeline: Timeline, update: Update, now: float) -> None:
        if start := update.start:
            timeline.first_token_at, timeline.queued_s = now, start.queued_s
            self.num_prompt_tokens += timeline.num_prompt_tokens
            self._first_token.observe(now - timeline.arrived_at)
            self._queue.observe(start.queued_s)
            self._prefill.observe(max(0.0, now - timeline.sent_at - start.queued_s))
        elif now > timeline.last_token_at:  # the tokens of one step have no gap between them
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

    def collect(self) -> list[Metric]:
        """The numbers, for `render_engines`."""
        return [*self.gauges_and_counters(), *(each.collect() for each in self.histograms)]

    def gauges_and_counters(self) -> Iterator[Metric]:
        engine, labels, info = self.engine, self._labels, self._info
        for name, meaning, value in (
            ("num_requests_running", "Sequences in the batch.", engine.num_running),
            ("num_requests_waiting", "Sequences in the queue.", engine.num_waiting),
            ("kv_cache_usage_perc", "Share of the KV cache in use.", engine.kv_usage),
            ("gpu_cache_usage_perc", "Older name of kv_cache_usage_perc.", engine.kv_usage),
            ("prompt_tokens_total", "Prompt tokens taken in.", self.num_prompt_tokens),
            ("generation_tokens_total", "Tokens generated.", self.num_output_tokens),
            ("prefix_cache_queries_total", "Tokens looked up.", engine.prefix_query_tokens),
            ("prefix_cache_hits_total", "Tokens found cached.", engine.prefix_hit_tokens),
            ("num_preemptions_total", "Sequences put back in the queue.", engine.num_preemptions),
        ):
            yield _family(name, meaning, [(labels, value)])
        by_reason = [
            (labels | {"finished_reason": reason}, count)
            for reason, count in self._finished.items()
        ]
        yield _family("request_success_total", "Sequences that ended.", by_reason)
        yield from self._of_drafts(
            engine.drafts or DraftStats(0, 0, (0,) * max(info.max_drafts, 1))
        )
        yield from self._of_host_tier(engine.host) if engine.host else ()
        states = [(labels | {"sleep_state": x}, int(x == self._sleep_state)) for x in _SLEEP_STATES]
        yield _family("engine_sleep_state", "Whether and how the engine sleeps.", states)
        shape = {"block_size": str(info.block_size), "num_gpu_blocks": str(info.num_blocks)}
        shape["engine"] = labels["engine"]
        yield _family("cache_config_info", "The shape of the KV cache.", [(shape, 1)])
        if self._adapters:
            running, waiting = (",".join(sorted(names)) for names in self._adapters[1]())
            lora = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
            lora["max_lora"] = str(self._adapters[0])
            yield _family("lora_requests_info", "The adapters in use.", [(lora, time.time())])

    def _of_host_tier(self, host: HostStats) -> Iterator[Metric]:
        missed = self.engine.prefix_query_tokens - self.engine.prefix_hit_tokens + host.hit_tokens
        for name, meaning, value in (
            ("external_prefix_cache_queries_total", "Tokens that the device lacked.", missed),
            ("external_prefix_cache_hits_total", "Tokens found on the host.", host.hit_tokens),
            ("kv_offload_cpu_cache_usage_perc", "Share of the host tier filled.", host.usage),
            ("kv_offload_store_bytes_total", "Bytes copied to the host.", host.stored_bytes),
            ("kv_offload_load_bytes_total", "Bytes copied back from it.", host.loaded_bytes),
        ):
            yield _family(name, meaning, [(self._labels, value)])

    def _of_drafts(self, drafts: DraftStats) -> Iterator[Metric]:
        for name, meaning, value in (
            ("drafts", "Times that a sequence's step had drafts.", drafts.num_verified),
            ("draft_tokens", "Drafts verified.", drafts.num_drafts),
            ("accepted_tokens", "Drafts accepted.", sum(drafts.num_accepted)),
        ):
            yield _family(f"spec_decode_num_{name}_total", meaning, [(self._labels, value)])
        by_position = [
            (self._labels | {"position": str(position)}, count)
            for position, count in enumerate(drafts.num_accepted)
        ]
        name = "spec_decode_num_accepted_tokens_per_pos_total"
        yield _family(name, "Drafts accepted, by their position.", by_position)

    def _add_histogram(
        self, name: str, meaning: str, bounds: list[float] = _DURATIONS_S
    ) -> _Histogram:
        self.histograms.append(_Histogram(name, meaning, bounds, self._labels))
        return self.histograms[-1]


def render(engines: Sequence[Metrics]) -> bytes:
    """A server's page, in Prometheus's text format."""
    parts = [_render_merged(family for each in engines for family in each.gauges_and_counters())]
    for first, *others in zip(*(each.histograms for each in engines), strict=True):
        # A family has its lines HELP and TYPE only once.
        parts += [first.render(), *(each.render().split(b"\n", 2)[2] for each in others)]
    return b"".join(parts)


def render_engines(collected: Mapping[int, Sequence[Metric]]) -> bytes:
    """One page for the engines of several servers, on which the label `engine` is each's key."""
    for engine, families in collected.items():
        for family in families:
            family.samples = [
                sample._replace(labels=sample.labels | {"engine": str(engine)})
                for sample in family.samples
            ]
    return _render_merged(family for engine in sorted(collected) for family in collected[engine])


def _render_merged(families: Iterable[Metric]) -> bytes:
    merged: dict[str, Metric] = {}
    for family in families:
        if (first := merged.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return generate_latest(_Families(merged.values()))


def _family(name: str, meaning: str, series: Sequence[tuple[_Labels, float]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"vllm:{name}", meaning, labels=[*series[0][0]])
    for labels, value in series:
        family.add_metric([*labels.values()], value)
    return family
