"""Shows how far the weights have loaded."""

from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from octavo.loading.weights import Weights


def load_with_progress(weights: Weights) -> None:
    columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True)
    console = Console(stderr=True, quiet=weights.shard.rank > 0)
    # By default rich would take over the streams, which an `LLM` shares with its caller.
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        weights.load(partial(bar.advance, bar.add_task("", total=weights.num_bytes)))
