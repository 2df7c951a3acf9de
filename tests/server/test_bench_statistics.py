"""The load tester's arithmetic and its reading of streams, against known values."""

import statistics
from itertools import pairwise

import pytest
from msgspec.structs import astuple
from pytest import approx

from octavo_server.load.results import Load
from octavo_server.load.stream import Outcome, ReplyStream, RequestFailed
from octavo_server.load.summary import distribution, summarize
from octavo_server.load.traffic import Recording, poisson_offsets
from server.bench_mock import DONE, event, token_event, usage_event

CHAT = {"messages": []}
FAST = Outcome(0.0, 0.4, None, [0.1, 0.2, 0.4], input_tokens=10, output_tokens=4, cached_tokens=8)
SLOW = Outcome(1.0, 2.0, None, [1.5, 2.0], input_tokens=20, output_tokens=2)
FAILED = Outcome(0.0, 0.001, "HTTP 503")


def read(*timed_events):
    stream = ReplyStream()
    for now, data in timed_events:
        stream.feed(data, now)
    return stream.outcome(planned_at=0, ended_at=9), stream.text


def test_percentiles_interpolate():
    assert astuple(distribution(range(1, 101))) == approx((50.5, 50.5, 90.1, 99.01, 100))
    assert distribution([]) is None


def test_summary_leaves_failures_out():
    point = summarize(Load(), Recording([FAST, SLOW, FAILED], duration_s=2.0), {})
    assert (point.num_served, point.failures) == (2, {"HTTP 503": 1})
    assert (point.input_tokens, point.cached_tokens) == (30, 8)
    assert (point.requests_per_s, point.output_tokens_per_s) == (1, 3)
    assert (point.ttft_ms.p50, point.ttft_ms.max) == approx((300, 500))
    assert (point.tpot_ms.p50, point.tpot_ms.max) == approx((300, 500))
    assert (point.itl_ms.p50, point.itl_ms.max) == approx((200, 500))
    assert (point.e2el_ms.p50, point.e2el_ms.max) == approx((700, 1000))
    assert (point.good_share, point.warnings) == (None, [])


@pytest.mark.parametrize(
    ("limits_ms", "num_good"),
    [({"ttft": 500}, 2), ({"tpot": 101}, 1), ({"e2el": 999}, 1), ({"ttft": 600, "tpot": 99}, 0)],
)
def test_good_requests_meet_every_limit(limits_ms, num_good):
    point = summarize(Load(), Recording([FAST, SLOW, FAILED], duration_s=2.0), limits_ms)
    assert (point.good_requests_per_s, point.good_share) == (num_good / 2, num_good / 3)


def test_one_token_has_no_time_per_token():
    outcome = Outcome(0.0, 0.3, None, [0.2], output_tokens=1)
    point = summarize(Load(), Recording([outcome], duration_s=1.0), {"tpot": 1})
    assert (point.tpot_ms, point.itl_ms, point.good_share) == (None, None, 1)


@pytest.mark.parametrize(
    ("cpu_s", "lag_s", "phrase"), [(1.9, 0.001, "95% of its one core"), (0.2, 0.08, "80 ms late")]
)
def test_a_struggling_client_is_reported(cpu_s, lag_s, phrase):
    recording = Recording([FAST], duration_s=2.0, client_cpu_s=cpu_s, client_lags_s=[lag_s])
    (warning,) = summarize(Load(), recording, {}).warnings
    assert phrase in warning


def test_arrivals_have_exponential_gaps_at_the_stated_rate():
    offsets = poisson_offsets(5001, rate=10, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(offsets)]
    assert (offsets[0], offsets[-1]) == approx((0, 500))
    assert (statistics.stdev(gaps), statistics.median(gaps)) == approx((0.1, 0.0693), rel=0.06)
    assert offsets == poisson_offsets(5001, 10, seed=1) != poisson_offsets(5001, 10, seed=2)
    assert poisson_offsets(1, rate=10, seed=1) == [0]


def test_events_may_be_split_anywhere_and_end_in_crlf():
    data = b": ping\n\n" + token_event({}, "é€", "stop") + usage_event(3, 2) + DONE
    outcome, text = read(*((1, bytes([byte])) for byte in data.replace(b"\n", b"\r\n")))
    assert (text, outcome.input_tokens, outcome.output_tokens) == ("é€", 3, 2)


def test_reasoning_is_timed_but_blank_events_are_not():
    outcome, text = read(
        (1, event({"choices": [{"delta": {"role": "assistant", "content": None}}]})),
        (2, token_event(CHAT, "")),
        (3, event({"choices": [{"delta": {"reasoning_content": "hm"}}]})),
        (4, token_event(CHAT, "yes")),
        (5, token_event(CHAT, "", "stop") + usage_event(1, 3)),
    )
    assert (outcome.token_times, text) == ([3, 4], "yes")


def test_a_reply_without_text_is_timed_by_its_blank_events():
    outcome, _ = read(
        (1, event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})),
        (2, token_event(CHAT, "")),
        (3, token_event(CHAT, "", "length") + usage_event(1, 2)),
    )
    assert outcome.token_times == [2, 3]


def test_usage_may_share_an_event_with_the_last_choice():
    usage = {"prompt_tokens": 7, "completion_tokens": 5}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    last = event({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
    outcome, _ = read((1, token_event({}, "five tokens in one")), (2, last))
    assert (outcome.output_tokens, outcome.cached_tokens, outcome.token_times) == (5, 4, [1])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (token_event({}, "a", "stop") + DONE, "no usage"),
        (token_event({}, "a", "stop"), "ended before"),
        (token_event({}, "a") + usage_event(1, 1) + DONE, "ended before"),
        (token_event({}, "a", "abort") + usage_event(1, 1) + DONE, "with 'abort'"),
        (b'error: {"message": "no slot"}\n\n', "error event: no slot"),
        (b"data: {oops\n\n", "unreadable event"),
    ],
)
def test_incomplete_replies_fail(data, reason):
    with pytest.raises(RequestFailed, match=reason):
        read((1, data))
