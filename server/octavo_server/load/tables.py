"""Shows a run in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from octavo_server.load.results import Point, Run

_MAX_REASONS_SHOWN = 5


def print_run(run: Run) -> None:
    # Model names and error messages come from the server, and must not be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{run.model} at {run.base_url}{run.endpoint}", style="bold", soft_wrap=True)
    console.print(_throughput_table(run))
    console.print(_latency_table(run.points))
    for point in run.points:
        for line in _failure_lines(point):
            console.print(f"{point.load}: {line}", style="red", soft_wrap=True)
        for warning in point.warnings:
            console.print(f"{point.load}: warning: {warning}", style="yellow", soft_wrap=True)


def _throughput_table(run: Run) -> Table:
    limits = ", ".join(f"{name} <= {ms:g} ms" for name, ms in run.goodput_limits_ms.items())
    headers = ["served", "failed", "req/s", "input\ntok/s", "output\ntok/s", "input\ncached"]
    speculates = any(point.accepted_length for point in run.points)
    headers += ["accepted\nlength"] if speculates else []
    table = _table([*headers, "good\nreq/s"] if limits else headers)
    table.caption = f"good: {limits}" if limits else None
    for point in run.points:
        cells = [
            str(point.num_served),
            str(point.num_failed),
            _number(point.requests_per_s),
            _number(point.input_tokens / point.duration_s),
            _number(point.output_tokens_per_s),
            _cached_share(point),
        ]
        if speculates:
            cells.append(_number(point.accepted_length))
        if limits:
            cells.append(f"{_number(point.good_requests_per_s)} ({point.good_share:.0%})")
        table.add_row(str(point.load), *cells)
    return table


def _latency_table(points: list[Point]) -> Table:
    table = _table(
        ["", "first token\n(ms)", "per token\n(ms)", "token gap\n(ms)", "whole reply\n(ms)"]
    )
    for point in points:
        latencies = (point.ttft_ms, point.tpot_ms, point.itl_ms, point.e2el_ms)
        for percentile in ("p50", "p90", "p99"):
            cells = [_number(getattr(latency, percentile, None)) for latency in latencies]
            table.add_row(str(point.load) if percentile == "p50" else "", percentile, *cells)
        table.add_section()
    return table


def _table(headers: list[str]) -> Table:
    table = Table("load", box=box.SIMPLE_HEAD, caption_justify="right", collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _failure_lines(point: Point) -> list[str]:
    reasons = list(point.failures.items())
    lines = [f"{count} failed: {reason}" for reason, count in reasons[:_MAX_REASONS_SHOWN]]
    if num_others := sum(count for _, count in reasons[_MAX_REASONS_SHOWN:]):
        lines.append(f"{num_others} failed for other reasons")
    return lines


def _cached_share(point: Point) -> str:
    if point.cached_tokens is None or not point.input_tokens:
        return "-"
    return f"{point.cached_tokens / point.input_tokens:.0%}"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:,.{decimals}f}"
