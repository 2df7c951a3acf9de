"""The engine's benchmark, which `octavo bench engine` runs. Serving never imports it.

workloads  fixed sets of requests, which the load tester also sends over HTTP
timing     runs them through `LLM`
limits     the least work that any engine would do for them
routing    the share of the experts that their steps read
"""


class BenchError(Exception):
    """A benchmark cannot run. The message is one line and names the cause."""
