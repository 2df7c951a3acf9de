"""Queries and cache rows for multi-head latent attention (MLA): each is [latent | rotated]."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention.qkv import check_store, heads_per_program, store_twin
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.fp8 import FP8, to_fp8_twin
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.positions.rotation import (
    angles_at,
    load_angles,
    load_channels,
    load_pairs,
    rotate_twin,
    store_channels,
    store_pairs,
    turn,
)
from octavo_kernels.type_checks import checks_classes

_Parts = tuple[Tensor, Tensor, Tensor, Tensor]


@checks_classes
def rotate_and_store_latent(
    q_latent: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    pool: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    *,
    adjacent: bool = False,
    kv_scales: Tensor | None = None,
) -> Tensor:
    """Store each token's [latent | rotated k_rope], and return [q_latent | rotated q_rope].

    `q_latent` is [tokens, heads, L], `q_rope` [tokens, heads, R], `latent` [tokens, L] and `k_rope`
    [tokens, R], with any token and head strides. `pool` is [pages, page_size, 1, L + R]; if it is
    FP8, rows are divided by `kv_scales[0]`. The other arguments are those of `rotate_and_store`.
    """
    parts = q_latent, q_rope, latent, k_rope
    shape = _check(parts, positions, angles)
    check_store("pool", pool, (None, None, 1, shape[2]), slots, kv_scales, latent)
    kv_scales = kv_scales if pool.dtype == FP8 else None
    gpu = launching.gpu_of(latent.device)
    if gpu is None:
        q, rows = _twin(parts, positions, angles, adjacent)
        store_twin([(pool, rows)], slots, kv_scales)
        return q.to(latent.dtype)
    q = latent.new_empty(shape)
    _launch(gpu, parts, positions, angles, adjacent, q, pool, slots, kv_scales)
    return q


@checks_classes
def rotate_and_quantize(
    q_latent: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    positions: Tensor,
    angles: Tensor,
    *,
    adjacent: bool = False,
    mul_q: float = 1.0,
    mul_kv: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return FP8 queries [tokens, heads, L + R] and FP8 rows [tokens, L + R].

    They are those of `rotate_and_store_latent`, times `mul_q` and `mul_kv`, clamped to FP8's range.
    """
    parts = q_latent, q_rope, latent, k_rope
    num_tokens, _, width = shape = _check(parts, positions, angles)
    for name, factor in (("mul_q", mul_q), ("mul_kv", mul_kv)):
        if not math.isfinite(factor):
            raise ValueError(f"{name} must be finite, not {factor}")
    gpu = launching.gpu_of(latent.device)
    if gpu is None:
        q, rows = _twin(parts, positions, angles, adjacent)
        return to_fp8_twin(q * mul_q), to_fp8_twin(rows[:, 0] * mul_kv)
    q, rows = latent.new_empty(shape, dtype=FP8), latent.new_empty(num_tokens, width, dtype=FP8)
    pool = rows[:, None, None]
    _launch(gpu, parts, positions, angles, adjacent, q, pool, None, None, mul_q, mul_kv)
    return q, rows


def _check(parts: _Parts, positions: Tensor, angles: Tensor) -> tuple[int, int, int]:
    """Return the shape of the queries."""
    q_latent, q_rope, latent, k_rope = parts
    check_activations("latent", latent)
    (num_tokens, width), dtype, device = latent.shape, latent.dtype, latent.device
    check_tensor("q_latent", q_latent, (num_tokens, None, width), dtype, device, strided_dims=2)
    heads = q_latent.size(1)
    check_tensor("q_rope", q_rope, (num_tokens, heads, None), dtype, device, strided_dims=2)
    if (rotated := q_rope.size(2)) % 2 or not rotated:
        raise ValueError(f"q_rope must have an even width, at least 2, not {rotated}")
    check_tensor("k_rope", k_rope, (num_tokens, rotated), dtype, device, strided_dims=1)
    check_tensor("positions", positions, (num_tokens,), torch.int32, device)
    check_tensor("angles", angles, (None, rotated), torch.float32, device)
    return num_tokens, heads, width + rotated


def _twin(parts: _Parts, positions: Tensor, angles: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
    q_latent, q_rope, latent, k_rope = parts
    rows = angles_at(angles, positions)
    return tuple(
        torch.cat([kept, rotate_twin(rotated, rows, adjacent)], 2)
        for kept, rotated in ((q_latent, q_rope), (latent[:, None], k_rope[:, None]))
    )


def _launch(
    gpu: launching.Gpu,
    parts: _Parts,
    positions: Tensor,
    angles: Tensor,
    adjacent: bool,
    q: Tensor,
    pool: Tensor,
    slots: Tensor | None,
    kv_scales: Tensor | None,
    mul_q: float = 1.0,
    mul_kv: float = 1.0,
) -> None:
    """Without `slots`, token t goes to slot t."""
    num_tokens, heads, width = parts[0].shape
    if not num_tokens:
        return
    block = heads_per_program(width)
    launching.launch(
        _join_kernel, gpu, (num_tokens * (launching.ceil_div(heads, block) + 1),),
        *(arg for part in parts for arg in (part, *part.stride()[:-1])),
        positions, angles, slots, kv_scales, float(mul_q), float(mul_kv), q, pool,
        POOL_STRIDES=pool.stride()[:2], PAGE_SIZE=pool.size(1), HEADS=heads, LATENT=width,
        ROTATED=angles.size(1), ADJACENT=adjacent, BLOCK=block, num_warps=2,
    )  # fmt: skip


@triton.jit
def _join(
    latent: tl.tensor, rope: tl.tensor, live: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    factor: tl.tensor, target: tl.tensor,
    LATENT: tl.constexpr, ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    kept = load_channels(latent, live, LATENT)
    first, second = load_pairs(rope, live, ROTATED, ADJACENT)
    first, second = turn(first, second, cos, sin)
    store_channels(target, kept * factor, live, LATENT)
    store_pairs(target + LATENT, first * factor, second * factor, live, ROTATED, ADJACENT)


@triton.jit
def _join_kernel(
    q_latent: tl.tensor, q_latent_token: tl.tensor, q_latent_head: tl.tensor,
    q_rope: tl.tensor, q_rope_token: tl.tensor, q_rope_head: tl.tensor,
    latent: tl.tensor, latent_token: tl.tensor, k_rope: tl.tensor, k_rope_token: tl.tensor,
    positions: tl.tensor, angles: tl.tensor, slots: tl.tensor, kv_scales: tl.tensor,
    mul_q: tl.tensor, mul_kv: tl.tensor, q: tl.tensor, pool: tl.tensor,
    POOL_STRIDES: tl.constexpr, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr,
    LATENT: tl.constexpr, ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK query heads of one token, or that token's row."""
    let_next_kernel_start(PDL)
    Q_BLOCKS: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // (Q_BLOCKS + 1)).to(tl.int64)
    block = tl.program_id(0) % (Q_BLOCKS + 1)
    slot = token if slots is None else tl.load(slots + token).to(tl.int64)
    cos, sin = load_angles(angles, tl.load(positions + token), True, ROTATED)
    if kv_scales is not None:
        mul_kv /= tl.load(kv_scales)
    wait_for_previous_kernel(PDL)

    if block < Q_BLOCKS:
        heads = block * BLOCK + tl.arange(0, BLOCK)[:, None].to(tl.int64)
        _join(
            q_latent + token * q_latent_token + heads * q_latent_head,
            q_rope + token * q_rope_token + heads * q_rope_head,
            heads < HEADS, cos, sin, mul_q, q + (token * HEADS + heads) * (LATENT + ROTATED),
            LATENT, ROTATED, ADJACENT,
        )  # fmt: skip
    elif slot >= 0:
        row = pool + slot // PAGE_SIZE * POOL_STRIDES[0] + slot % PAGE_SIZE * POOL_STRIDES[1]
        _join(
            latent + token * latent_token, k_rope + token * k_rope_token,
            True, cos, sin, mul_kv, row, LATENT, ROTATED, ADJACENT,
        )  # fmt: skip
