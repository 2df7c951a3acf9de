"""Packed attention and its gradients, beside PyTorch's FlashAttention backend (FA2)."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from octavo_kernels import Offsets, varlen_attention
from octavo_kernels.bench.cases.case import HEADS, KV_HEADS, Call, Case, randn

_LENGTHS = {
    "4 x 4096": [4096] * 4,
    "16 uneven": [50 + index * 1237 % 2000 for index in range(16)],  # from 50 to 2,048 tokens
    "64 x 256": [256] * 64,
}


class _Problem(NamedTuple):
    lengths: list[int]
    kv_heads: int
    width: int
    causal: bool

    def inputs(self) -> list[torch.Tensor]:
        """q, k, v and the output's gradient."""
        counts = HEADS, self.kv_heads, self.kv_heads, HEADS
        return [randn(sum(self.lengths), heads, self.width) for heads in counts]


def cases() -> Iterator[Case]:
    for kv_heads, width in ((KV_HEADS, 128), (HEADS, 64)):
        for causal in (True, False):
            for name, lengths in _LENGTHS.items():
                title = f"D {width}, {'causal' if causal else 'full'}, {name}"
                yield from _compared(title, _Problem(lengths, kv_heads, width, causal))


def _compared(title: str, problem: _Problem) -> Iterator[Case]:
    pairs = sum(n * (n + 1) / 2 if problem.causal else n * n for n in problem.lengths)
    num_bytes = 4 * sum(problem.lengths) * (HEADS + problem.kv_heads) * problem.width
    for direction, matmuls, passes in (("forward", 2, 1), ("backward", 5, 2)):
        flop = 2 * matmuls * pairs * HEADS * problem.width
        for suffix, build in (("", _octavo), (": FA2", _flash)):
            prepare = partial(build, problem, direction == "backward")
            yield Case(f"varlen {direction}, {title}{suffix}", prepare, passes * num_bytes, flop)


def _octavo(problem: _Problem, backward: bool) -> Call:
    q, k, v, d_out = problem.inputs()
    offsets = Offsets.from_lengths(problem.lengths, q.device)
    forward = partial(
        varlen_attention, q.requires_grad_(backward), k, v, offsets, causal=problem.causal
    )
    if not backward:
        return forward
    # Autograd would run this on the forward pass's stream, which is not the one being captured.
    out: Any = forward()[0]
    return lambda: out.grad_fn.apply(d_out, None)


def _flash(problem: _Problem, backward: bool) -> Call:
    q, k, v, d_out = problem.inputs()
    offsets, longest = Offsets.from_lengths(problem.lengths, q.device).tensor, max(problem.lengths)
    settings = offsets, offsets, longest, longest, 0.0, problem.causal
    forward = partial(torch.ops.aten._flash_attention_forward, q, k, v, *settings, False)
    if not backward:
        return forward
    out, lse, *random_state, _ = forward()
    return partial(
        torch.ops.aten._flash_attention_backward, d_out, q, k, v, out, lse, *settings, *random_state
    )
