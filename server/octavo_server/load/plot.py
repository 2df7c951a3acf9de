"""`octavo bench plot`: latency against throughput, with one colour for each saved run."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.bench import BenchError
from octavo_server.load.results import Point, Run, load_run

try:
    from matplotlib import patheffects, rc_context, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ModuleNotFoundError:
    raise BenchError("plots need matplotlib: pip install matplotlib") from None

_PANELS = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "itl_ms": "Gap between tokens",
}
_GREY = "#555555"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels are the user's text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.12,
}


class Series(NamedTuple):
    label: str
    run: Run


def main(args: argparse.Namespace) -> None:
    series = []
    for path in args.runs:
        run = load_run(path)
        if not any(point.num_served for point in run.points):
            raise BenchError(f"{path} has no served request to plot")
        series.append(Series(run.label or path.stem, run))
    if args.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError(f"--output should end in .png, .svg or .pdf, not {args.output}")
    try:
        with rc_context(_STYLE):
            draw(series).savefig(args.output, dpi=150)
    except OSError as error:
        raise BenchError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"wrote {args.output}")


def draw(series: Sequence[Series]) -> Figure:
    points = [point for _, run in series for point in run.points]
    # Replies of one token have no time per token and no gaps.
    metrics = [name for name in _PANELS if any(getattr(point, name) for point in points)]
    figure = Figure(figsize=(max(7, 4.4 * len(metrics)), 4.8), layout="constrained")
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        for index, (_, run) in enumerate(series):
            _draw_run(axes, run.points, metric, index)
        _finish_panel(axes, _PANELS[metric])
    models = ", ".join(dict.fromkeys(run.model for _, run in series))
    # Matplotlib's own wrapping reads dollar signs as mathematics, whatever the style says.
    title = textwrap.fill(f"Latency against throughput: {models}", int(8 * figure.get_figwidth()))
    figure.suptitle(title, weight="bold")
    _add_legend(figure, series, any(point.num_failed for point in points))
    return figure


def _draw_run(axes: Axes, points: list[Point], metric: str, index: int) -> None:
    color, names_above = f"C{index}", index % 2  # so that two close curves keep theirs apart
    for curve in _curves([point for point in points if getattr(point, metric)]):
        throughputs = [point.output_tokens_per_s for point in curve]
        medians = [getattr(point, metric).p50 for point in curve]
        tails = [getattr(point, metric).p99 for point in curve]
        axes.plot(throughputs, medians, "o-", color=color, markersize=5, linewidth=2)
        axes.plot(throughputs, tails, "^--", color=color, markersize=4, linewidth=1, alpha=0.75)
        for point, place in zip(curve, zip(throughputs, medians, strict=True), strict=True):
            if point.num_failed:
                axes.plot(*place, "x", color="black", markersize=10)
            axes.annotate(
                _short_name(point),
                place,
                xytext=(-4, 4) if names_above else (4, -11),
                ha="right" if names_above else "left",
                textcoords="offset points",
                color=color,
                fontsize=8,
                path_effects=[patheffects.withStroke(linewidth=2, foreground="white")],
            )


def _curves(points: list[Point]) -> list[list[Point]]:
    """Points in order of rising load. A sweep of rates makes one curve for each cap."""
    unlimited = float("inf")
    sweeps_rate = len({point.load.request_rate for point in points}) > 1
    curves: dict[int | None, list[Point]] = {}
    for point in sorted(
        points,
        key=lambda p: (p.load.request_rate or unlimited, p.load.max_concurrency or unlimited),
    ):
        curves.setdefault(point.load.max_concurrency if sweeps_rate else None, []).append(point)
    return list(curves.values())


def _short_name(point: Point) -> str:
    if point.load.request_rate:
        return f"{point.load.request_rate:g}/s"
    return str(point.load.max_concurrency or "all")


def _finish_panel(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="output tokens a second", ylabel="ms")
    axes.margins(x=0.08, y=0.08)
    axes.set_xlim(left=0)
    plain_numbers = ticker.StrMethodFormatter("{x:,.10g}")
    lowest, highest = axes.dataLim.intervaly
    # An overloaded point is often a hundred times slower, and would flatten the others.
    if lowest > 0 and highest / lowest > 10:
        axes.set(yscale="log", ylabel="ms, log scale")
        steps = (1, 2, 5) if highest / lowest < 1000 else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set_ylim(0, highest * 1.1 or 1)
    axes.yaxis.set_major_formatter(plain_numbers)
    axes.xaxis.set_major_formatter(plain_numbers)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def _add_legend(figure: Figure, series: Sequence[Series], has_failures: bool) -> None:
    entries = [
        (Line2D([], [], color=f"C{index}", linewidth=5), label)
        for index, (label, _) in enumerate(series)
    ]
    entries += [
        (Line2D([], [], color=_GREY, marker="o", linewidth=2), "p50 (labels: clients or rate)"),
        (Line2D([], [], color=_GREY, marker="^", linestyle="--", linewidth=1), "p99"),
    ]
    if has_failures:
        entries.append((Line2D([], [], color="black", marker="x", linestyle=""), "some failed"))
    handles, labels = zip(*entries, strict=True)
    num_columns = 2 * len(figure.axes)
    figure.legend(handles, labels, loc="outside lower center", ncols=num_columns)
