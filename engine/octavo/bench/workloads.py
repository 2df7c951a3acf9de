"""Fixed workloads, the same over HTTP and in process.

Their requests are submitted together, sampled greedily and run past end-of-sequence, so each
yields exactly `output_len` tokens.
"""

import random
from typing import NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    output_len: int


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # for each request: prompt tokens of its own, output tokens
    prefix_len: int = 0  # tokens that open every prompt


def _uneven_lengths(num_requests: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    # Published figures depend on these lengths, and of the generator's methods only `random` is
    # promised to repeat in every Python version.
    rng = random.Random("throughput/lengths")

    def draw() -> int:
        return shortest + int(rng.random() * (longest - shortest + 1))

    return [(draw(), draw()) for _ in range(num_requests)]


WORKLOADS = {
    "single": Workload([(128, 256)]),
    "batch32": Workload([(1024, 256)] * 32),
    "throughput": Workload(_uneven_lengths(256, 100, 1024)),
    "prefill": Workload([(8192, 1)]),
    "shared-prefix": Workload([(64, 128)] * 128, prefix_len=4096),
    "batch4": Workload([(512, 256)] * 4),
    "batch128": Workload([(256, 128)] * 128),
    "long": Workload([(16384, 128)] * 4),
}
DEFAULT_WORKLOADS = ["single", "batch32", "throughput", "prefill", "shared-prefix"]

WARMUP_OUTPUT_LEN = 16


def make_requests(name: str, vocab_size: int, seed: int) -> list[Request]:
    """One pass of a workload. Give each pass its own seed, or it finds the last one cached."""
    workload = WORKLOADS[name]
    rng = random.Random(f"{name}/{seed}")
    token_ids = range(vocab_size)
    prefix = rng.choices(token_ids, k=workload.prefix_len)
    return [
        Request(prefix + rng.choices(token_ids, k=input_len), output_len)
        for input_len, output_len in workload.lengths
    ]
