"""What the delta rule's kernels share: the heads' sizes, and how a token is read."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import tl, triton

L2_EPS = 1e-6
_L2_EPS = tl.constexpr(L2_EPS)
DECAY_WIDTH = 4  # A draft's record ends with its decay, padded so that the next is aligned.


class DeltaGates(NamedTuple):
    """A token keeps `exp(-exp(a_log) * softplus(a + dt_bias))` of a head's state, and writes to
    it with the strength `sigmoid(b)`.
    """

    a: Tensor  # [tokens, value heads], like `b`
    b: Tensor
    a_log: Tensor  # fp32 [value heads], like `dt_bias`
    dt_bias: Tensor

    def arguments(self) -> tuple[Tensor | int, ...]:
        return *self, self.a.stride(0), self.b.stride(0)


class Heads(NamedTuple):
    """Consecutive value heads share one head of queries and keys. In a kernel, all constexpr."""

    KEY_HEADS: int
    VALUE_HEADS: int
    KEY_DIM: int
    VALUE_DIM: int
    KEY_BLOCK: int  # the widths, padded for `tl.dot`
    VALUE_BLOCK: int

    @classmethod
    def of(cls, key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> Heads:
        blocks = map(launching.padded_width, (key_dim, value_dim))
        return cls(key_heads, value_heads, key_dim, value_dim, *blocks)

    def constants(self) -> Heads:
        return Heads(*map(tl.constexpr, self))


@triton.jit
def head_columns(head: tl.tensor, HEADS: Heads) -> tl.tuple:
    """Where a value head's query, key and value begin in a token's row."""
    ALL_KEYS: tl.constexpr = HEADS.KEY_HEADS * HEADS.KEY_DIM
    query = head // (HEADS.VALUE_HEADS // HEADS.KEY_HEADS) * HEADS.KEY_DIM
    return query, ALL_KEYS + query, 2 * ALL_KEYS + head * HEADS.VALUE_DIM


@triton.jit
def unit_scales(q: tl.tensor, k: tl.tensor, KEY_DIM: tl.constexpr) -> tl.tuple:
    """What gives a key the length 1, and a query the length KEY_DIM ** -0.5."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    q_scale = tl.rsqrt(tl.sum(q * q, -1) + _L2_EPS) * KEY_DIM**-0.5
    return q_scale, tl.rsqrt(tl.sum(k * k, -1) + _L2_EPS)


@triton.jit
def log_decay_and_strength(
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor
) -> tl.tuple:
    step = a.to(tl.float32) + dt_bias
    softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
    return -tl.exp(a_log) * softplus, tl.sigmoid(b.to(tl.float32))
