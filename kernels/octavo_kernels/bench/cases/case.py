"""One thing to time, and the makings of its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Call = Callable[[], object]
DEVICE = "cuda"

# Llama-3.1-8B's sizes
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
WIDTH, INNER, VOCAB = 4096, 14336, 128256


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Call]  # makes fresh inputs and returns the call on them
    num_bytes: float  # the least that any kernel would move, as `flop` is the least it would do
    flop: float = 0


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(DEVICE)


def random_subsets(count: int, size: int, among: int) -> Tensor:
    """int32 [count, size]: each row has distinct numbers below `among`, ascending."""
    return torch.rand(count, among, device=DEVICE).topk(size).indices.sort().values.int()
