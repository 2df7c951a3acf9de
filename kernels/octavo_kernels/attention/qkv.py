"""From a fused QKV projection to queries and a filled cache, in one kernel."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.norm import Norm, normalize_twin
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    qkv: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    *,
    bias: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    """Add the bias, split, norm each head, apply RoPE, store K and V, and return Q.

    `qkv` is [tokens, Q | K | V] and the result [tokens, heads, head_dim]. The pools are
    [pages, page_size, KV heads, width]. Token t goes to `slots[t]`, which is page times page_size
    plus offset, or nowhere if that is -1. `angles` is fp32 [positions, R], cosines then sines; it
    rotates channel i with i + R/2, and leaves channels from R on alone. The norms are RMS norms
    without bias.
    """
    check_activations("qkv", qkv)
    num_tokens, dtype, device = qkv.size(0), qkv.dtype, qkv.device
    check_tensor("k_pool", k_pool, (None,) * 4, dtype, device, strided_dims=3)
    check_tensor("v_pool", v_pool, (*k_pool.shape[:3], None), dtype, device, strided_dims=3)
    check_tensor("slots", slots, (num_tokens,), torch.int32, device)
    check_tensor("positions", positions, (num_tokens,), torch.int32, device)
    check_tensor("angles", angles, (None, None), torch.float32, device)
    (_, page_size, kv_heads, key_dim), value_dim = k_pool.shape, v_pool.size(3)
    heads, leftover = divmod(qkv.size(1) - kv_heads * (key_dim + value_dim), key_dim)
    if heads < 1 or leftover:
        raise ValueError(f"qkv is {qkv.size(1)} wide, which is not whole heads of these pools")
    if (rotated := angles.size(1)) % 2 or not 0 < rotated <= key_dim:
        raise ValueError(f"angles must have an even width from 2 to {key_dim}, not {rotated}")
    if bias is not None:
        check_tensor("bias", bias, (qkv.size(1),), dtype, device)
    for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
        if norm is not None:
            norm.check(name, key_dim, qkv)
            if norm.centered or norm.bias is not None:
                raise ValueError(f"{name} must be an RMS norm without bias")

    gpu = launching.describe(device)
    if gpu is None:
        return _twin(qkv, k_pool, v_pool, slots, positions, angles, bias, q_norm, k_norm, heads)
    q = qkv.new_empty(num_tokens, heads, key_dim)
    if not num_tokens:
        return q
    q_gain, q_eps = q_norm[:2] if q_norm else (None, 0.0)
    k_gain, k_eps = k_norm[:2] if k_norm else (None, 0.0)
    programs = sum(launching.ceil_div(n, _HEADS_PER_PROGRAM) for n in (heads, kv_heads, kv_heads))
    launching.launch(
        _rotate_and_store_kernel, gpu, (num_tokens * programs,),
        qkv, qkv.stride(0), bias, q_gain, q_eps, k_gain, k_eps,
        positions, angles, slots, q, k_pool, v_pool,
        K_STRIDES=k_pool.stride(), V_STRIDES=v_pool.stride(), PAGE_SIZE=page_size,
        HEADS=heads, KV_HEADS=kv_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, ROTATED=rotated,
        BLOCK=_HEADS_PER_PROGRAM, num_warps=2,
    )  # fmt: skip
    return q


def _twin(
    qkv: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    bias: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    heads: int,
) -> Tensor:
    (_, page_size, kv_heads, key_dim), value_dim = k_pool.shape, v_pool.size(3)
    qkv = qkv if bias is None else qkv + bias
    qk, v = qkv.split_with_sizes([(heads + kv_heads) * key_dim, kv_heads * value_dim], 1)
    qk, v = qk.view(-1, heads + kv_heads, key_dim), v.view(-1, kv_heads, value_dim)
    if q_norm or k_norm:
        parts = zip(qk.split_with_sizes([heads, kv_heads], 1), (q_norm, k_norm), strict=True)
        qk = torch.cat([normalize_twin(part, norm) if norm else part for part, norm in parts], 1)
    half = angles.size(1) // 2
    cos, sin = angles.index_select(0, positions).view(-1, 2, 1, half).unbind(1)
    first, second, rest = qk.split_with_sizes([half, half, key_dim - 2 * half], 2)
    turned = (first * cos).addcmul_(second, sin, value=-1), (first * sin).addcmul_(second, cos)
    q, k = torch.cat([*turned, rest], 2).to(qkv.dtype).split_with_sizes([heads, kv_heads], 1)
    places = slots.numpy().astype(np.int64)
    if (places < 0).any():
        k, v, places = k[slots >= 0], v[slots >= 0], places[places >= 0]
    where = tuple(map(torch.from_numpy, np.divmod(places, page_size)))
    k_pool.index_put_(where, k)
    v_pool.index_put_(where, v)
    return q.contiguous()


@triton.jit
def _load_channels(
    source: tl.tensor, bias: tl.tensor, columns: tl.tensor, live: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """COUNT channels of the heads that begin at `columns`, with their indexes and mask."""
    offsets = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    inside = live & (offsets < COUNT)
    x = tl.load(source + columns + FIRST + offsets, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns + FIRST + offsets, inside, 0.0)
    return x, FIRST + offsets, inside


@triton.jit
def _rotate_heads(
    source: tl.tensor, bias: tl.tensor, columns: tl.tensor, live: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, cos: tl.tensor, sin: tl.tensor, target: tl.tensor,
    DIM: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = ROTATED // 2
    first, first_at, paired = _load_channels(source, bias, columns, live, 0, HALF)
    second, second_at, _ = _load_channels(source, bias, columns, live, HALF, HALF)
    if DIM > ROTATED:
        rest, rest_at, unpaired = _load_channels(
            source, bias, columns, live, ROTATED, DIM - ROTATED
        )
    if gain is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        if DIM > ROTATED:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares / DIM + eps)
        first *= factor * tl.load(gain + first_at, paired, 0.0)
        second *= factor * tl.load(gain + second_at, paired, 0.0)
        if DIM > ROTATED:
            rest *= factor * tl.load(gain + rest_at, unpaired, 0.0)
    tl.store(target + first_at, first * cos - second * sin, paired)
    tl.store(target + second_at, first * sin + second * cos, paired)
    if DIM > ROTATED:
        tl.store(target + rest_at, rest, unpaired)


@triton.jit
def _rotate_and_store_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor, bias: tl.tensor,
    q_gain: tl.tensor, q_eps: tl.tensor, k_gain: tl.tensor, k_eps: tl.tensor,
    positions: tl.tensor, angles: tl.tensor, slots: tl.tensor,
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROTATED: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK heads of one token: queries, keys or values."""
    let_next_kernel_start(OVERLAP)
    Q_BLOCKS: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    KV_BLOCKS: tl.constexpr = (KV_HEADS + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // (Q_BLOCKS + 2 * KV_BLOCKS)).to(tl.int64)
    block = tl.program_id(0) % (Q_BLOCKS + 2 * KV_BLOCKS)
    source = qkv + token * qkv_stride
    slot = tl.load(slots + token).to(tl.int64)
    page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE
    stored_heads = tl.where(slot >= 0, KV_HEADS, 0)
    pairs = tl.arange(0, triton.next_power_of_2(ROTATED // 2))[None, :]
    cosines = angles + tl.load(positions + token).to(tl.int64) * ROTATED + pairs
    cos = tl.load(cosines, pairs < ROTATED // 2, 0.0)
    sin = tl.load(cosines + ROTATED // 2, pairs < ROTATED // 2, 0.0)
    lanes = tl.arange(0, BLOCK)[:, None].to(tl.int64)
    wait_for_previous_kernel(OVERLAP)

    if block < Q_BLOCKS:
        heads = block * BLOCK + lanes
        _rotate_heads(
            source, bias, heads * KEY_DIM, heads < HEADS, q_gain, q_eps, cos, sin,
            q + (token * HEADS + heads) * KEY_DIM, KEY_DIM, ROTATED,
        )  # fmt: skip
    elif block < Q_BLOCKS + KV_BLOCKS:
        heads = (block - Q_BLOCKS) * BLOCK + lanes
        target = k_pool + page * K_STRIDES[0] + offset * K_STRIDES[1] + heads * K_STRIDES[2]
        _rotate_heads(
            source, bias, (HEADS + heads) * KEY_DIM, heads < stored_heads,
            k_gain, k_eps, cos, sin, target, KEY_DIM, ROTATED,
        )  # fmt: skip
    else:
        heads = (block - Q_BLOCKS - KV_BLOCKS) * BLOCK + lanes
        target = v_pool + page * V_STRIDES[0] + offset * V_STRIDES[1] + heads * V_STRIDES[2]
        columns = (HEADS + KV_HEADS) * KEY_DIM + heads * VALUE_DIM
        live = heads < stored_heads
        values, channels, inside = _load_channels(source, bias, columns, live, 0, VALUE_DIM)
        tl.store(target + channels, values, inside)
