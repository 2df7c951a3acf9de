"""A run as it is saved. A field with a default may be added; other changes need a new version."""

from pathlib import Path
from typing import Any

import msgspec

from octavo.bench import BenchError

FORMAT_VERSION = 1


class Load(msgspec.Struct, frozen=True):
    request_rate: float | None = None  # conversations a second; None sends without waiting
    max_concurrency: int | None = None

    def __str__(self) -> str:
        if self.request_rate is not None:
            cap = f", at most {self.max_concurrency}" if self.max_concurrency else ""
            return f"{self.request_rate:g}/s{cap}"
        if self.max_concurrency is None:
            return "all at once"
        return f"{self.max_concurrency} client{'' if self.max_concurrency == 1 else 's'}"


class Distribution(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Point(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The result at one load. Tokens, rates and latencies are those of served requests alone."""

    load: Load
    duration_s: float
    num_served: int
    failures: dict[str, int]  # how many, by reason
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None  # None if the server does not say
    requests_per_s: float
    output_tokens_per_s: float
    good_requests_per_s: float | None  # None without limits
    good_share: float | None  # of all requests, failed ones included
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    itl_ms: Distribution | None
    e2el_ms: Distribution | None
    client_cpu_share: float
    client_lag_ms: Distribution | None
    warnings: list[str]
    accepted_length: float | None = None  # tokens a step with drafts, by the metrics

    @property
    def num_failed(self) -> int:
        return sum(self.failures.values())


class Run(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    label: str | None
    started_at: str
    base_url: str
    endpoint: str
    model: str
    prompts: dict[str, Any]  # the flags that chose them
    sampling: dict[str, Any]
    goodput_limits_ms: dict[str, float]
    points: list[Point]


class _Header(msgspec.Struct):
    version: int


def save_run(run: Run, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None


def load_run(path: Path) -> Run:
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).version
        if version != FORMAT_VERSION:
            raise BenchError(
                f"{path} has format version {version}; this Octavo reads {FORMAT_VERSION}"
            )
        return msgspec.json.decode(text, type=Run)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is not a run saved by `octavo bench serve`: {error}") from None
