"""Fills the weights, and shows how far that has come."""

from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from octavo.loading.weights import Weights
from octavo.options import EngineOptions


def fill_weights(weights: Weights, options: EngineOptions) -> None:
    if options.load_format == "dummy":
        weights.fill_randomly(options.seed or 0)
        return
    columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True)
    # Only the first rank of the first engine shows it, as bars would overwrite each other.
    console = Console(stderr=True, quiet=weights.shard.rank + options.data_parallel_rank > 0)
    # By default rich would take over the streams, which an `LLM` shares with its caller.
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        weights.load(partial(bar.advance, bar.add_task("", total=weights.num_bytes)))
