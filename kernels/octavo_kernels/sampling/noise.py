"""Gumbel noise as a hash of seed, position and token, the same in the kernel and its twin.

The token with the largest `logit + temperature * noise` is a draw from the softmax. Winners come
from uniform numbers near 0, where fp32 is fine-grained. The mixer is MurmurHash3's finalizer.
"""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels.language import tl, triton
from octavo_kernels.sampling.settings import SEED

_FIRST, _SECOND = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32
_BELOW_ONE = 1 - 2**-24
FIRST, SECOND, BELOW_ONE = map(tl.constexpr, (_FIRST, _SECOND, _BELOW_ONE))


def gumbel_twin(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size] noise for int64 `seeds` and int32 `positions`."""

    def mix(bits: Tensor) -> Tensor:
        bits = (bits ^ (bits >> 16 & 0xFFFF)).mul_(_FIRST)
        bits = bits.bitwise_xor_(bits >> 13 & 0x7FFFF).mul_(_SECOND)
        return bits.bitwise_xor_(bits >> 16 & 0xFFFF)

    inner = mix(mix(seeds.int()) + positions)[:, None]
    outer = mix(mix((seeds >> 32).int() + positions)[:, None] ^ inner)
    bits = mix(mix(torch.arange(vocab_size, dtype=torch.int32) ^ inner).add_(outer))
    uniform = (bits & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=_BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * FIRST
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * SECOND
    return bits ^ (bits >> 16 & 0xFFFF)


@triton.jit
def gumbel(record: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    inner = _mix(_mix(tl.load(record + SEED)) + position)
    outer = _mix(_mix(tl.load(record + SEED + 1) + position) ^ inner)
    bits = _mix(_mix(tokens ^ inner) + outer)
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    # -log(1 - u), by its series where 1 - u would round u away
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1.0 - uniform)))
