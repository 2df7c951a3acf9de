"""From a fused QKV projection to queries and a filled cache, in one kernel."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.norm import Norm, normalize_twin
from octavo_kernels.fp8 import FP8, to_fp8_twin
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.positions.rotation import (
    angles_at,
    check_angles,
    load_angles,
    load_channels,
    load_pairs,
    rotate_twin,
    store_channels,
    store_pairs,
    turn,
)
from octavo_kernels.type_checks import checks_classes

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@checks_classes
def rotate_and_store(
    qkv: Tensor,
    k_pool: Tensor | None,
    v_pool: Tensor | None,
    slots: Tensor | None,
    positions: Tensor,
    angles: Tensor | None,
    *,
    adjacent: bool = False,
    bias: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    kv_scales: Tensor | None = None,
    head_dim: int | None = None,
    keys_are_values: bool = False,
) -> Tensor:
    """Add the bias, split, norm each head, apply RoPE, store K and V, and return Q.

    `qkv` is [tokens, Q | K | V] and the result [tokens, heads, head_dim]. The pools are
    [pages, page_size, KV heads, width]. Token t goes to `slots[t]`, which is page times page_size
    plus offset, or nowhere if that is -1. Without pools, `qkv` holds Q alone, in heads of
    `head_dim`. FP8 pools get K and V divided by `kv_scales`, fp32 [2]; other pools ignore it.
    If `keys_are_values`, `qkv` is [tokens, Q | K], and V is K before its norm and RoPE.

    `angles` is fp32 [positions, R], cosines then sines, or None for no RoPE. It rotates channel i
    with i + R/2, or 2i with 2i + 1 if `adjacent`, and leaves channels from R on alone. The norms
    are RMS norms without bias.
    """
    if is_checked := launching.is_checked():
        check_activations("qkv", qkv)
    (num_tokens, width), dtype, device = qkv.shape, qkv.dtype, qkv.device
    if k_pool is not None and v_pool is not None and slots is not None:
        if is_checked:
            check_store("k_pool", k_pool, (None,) * 4, slots, kv_scales, qkv)
            shape = (*k_pool.shape[:3], None)
            check_tensor("v_pool", v_pool, shape, k_pool.dtype, device, strided_dims=3)
        (_, page_size, kv_heads, key_dim), value_dim = k_pool.shape, v_pool.size(3)
        kv_scales = kv_scales if k_pool.dtype == FP8 else None
        k_strides, v_strides = k_pool.stride(), v_pool.stride()
        if head_dim not in (None, key_dim):
            raise ValueError(f"head_dim must be {key_dim}, as in k_pool, not {head_dim}")
    elif k_pool is None and v_pool is None and head_dim is not None and head_dim > 0:
        page_size, kv_heads, key_dim, value_dim = 0, 0, head_dim, head_dim
        slots, kv_scales, k_strides, v_strides = None, None, (), ()
    else:
        raise ValueError("give k_pool, v_pool and slots, or else no pool and a positive head_dim")
    if keys_are_values and value_dim != key_dim:
        raise ValueError(f"keys_are_values needs pools of one width, not {key_dim} and {value_dim}")
    v_start = width - kv_heads * value_dim
    qk_end = width if keys_are_values else v_start
    heads, leftover = divmod(qk_end - kv_heads * key_dim, key_dim)
    if heads < 1 or leftover:
        raise ValueError(f"qkv is {width} wide, which is not whole heads of these sizes")
    if is_checked:
        check_tensor("positions", positions, (num_tokens,), torch.int32, device)
        if angles is not None:
            check_angles(angles, key_dim, device)
        if bias is not None:
            check_tensor("bias", bias, (width,), dtype, device)
        _check_norm("q_norm", q_norm, key_dim, qkv)
        _check_norm("k_norm", k_norm, key_dim, qkv)
        _check_norm("v_norm", v_norm, value_dim, qkv)

    gpu = launching.gpu_of(device)
    if gpu is None:
        qkv = qkv if bias is None else qkv + bias
        qk, v = qkv.narrow(1, 0, qk_end), qkv.narrow(1, v_start, width - v_start)
        qk = qk.view(num_tokens, heads + kv_heads, key_dim)
        if q_norm or k_norm:
            q, k = qk.split_with_sizes([heads, kv_heads], 1)
            qk = torch.cat([_normed_twin(q, q_norm), _normed_twin(k, k_norm)], 1)
        if angles is not None:
            qk = rotate_twin(qk, angles_at(angles, positions), adjacent)
        q, k = qk.split_with_sizes([heads, kv_heads], 1)
        if k_pool is not None and v_pool is not None and slots is not None:
            v = _normed_twin(v.view(num_tokens, kv_heads, value_dim), v_norm)
            store_twin([(k_pool, k), (v_pool, v)], slots, kv_scales)
        return q.to(dtype, copy=True, memory_format=torch.contiguous_format)

    q = qkv.new_empty(num_tokens, heads, key_dim)
    if not num_tokens:
        return q
    norms = [part for n in (q_norm, k_norm, v_norm) for part in (n[:2] if n else (None, None))]
    block = heads_per_program(max(key_dim, value_dim))
    programs = sum(launching.ceil_div(n, block) for n in (heads, kv_heads, kv_heads))
    launching.launch(
        _rotate_and_store_kernel, gpu, (num_tokens * programs,),
        qkv, qkv.stride(0), bias, *norms, positions, angles, slots, kv_scales, q, k_pool, v_pool,
        K_STRIDES=k_strides, V_STRIDES=v_strides, PAGE_SIZE=page_size, V_START=v_start,
        HEADS=heads, KV_HEADS=kv_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        ROTATED=0 if angles is None else angles.size(1), ADJACENT=adjacent, BLOCK=block,
        num_warps=2,
    )  # fmt: skip
    return q


def heads_per_program(width: int) -> int:
    """Two warps take at most 8 heads and 1,024 channels, so that one token fills many SMs."""
    return min(max(1024 // launching.power_of_two(width), 1), 8)


def check_store(
    name: str,
    pool: Tensor,
    shape: tuple[int | None, ...],
    slots: Tensor,
    kv_scales: Tensor | None,
    source: Tensor,
) -> None:
    """Check that `pool` can take the tokens of `source`."""
    dtype = FP8 if pool.dtype == FP8 else source.dtype
    strided_dims = 3 if launching.gpu_of(source.device) else 4
    check_tensor(name, pool, shape, dtype, source.device, strided_dims=strided_dims)
    if 0 in pool.shape[1:]:
        raise ValueError(f"{name} must not have an empty dimension, as {list(pool.shape)} does")
    check_tensor("slots", slots, (source.size(0),), torch.int32, source.device)
    if kv_scales is not None:
        check_tensor("kv_scales", kv_scales, (2,), torch.float32, source.device)


def store_twin(stores: list[tuple[Tensor, Tensor]], slots: Tensor, scales: Tensor | None) -> None:
    """Write each pair's rows [tokens, KV heads, width] into its pool."""
    kept, where = _places(slots.numpy().tobytes(), stores[0][0].size(1))
    for index, (pool, rows) in enumerate(stores):
        if pool.dtype == FP8:
            rows = to_fp8_twin(rows if scales is None else rows.float() / scales[index])
        bits = _BITS[pool.itemsize]  # numpy copies whole rows, and torch would index each element
        pool.view(bits).numpy()[where] = rows.to(pool.dtype).view(bits).numpy()[kept]


@lru_cache(4)  # a step's layers have the same slots
def _places(slots: bytes, page_size: int) -> tuple[np.ndarray | slice, tuple[np.ndarray, ...]]:
    """The tokens that are stored, and their pages and offsets."""
    places = np.frombuffer(slots, np.int32).astype(np.intp)
    kept = slice(None) if (places >= 0).all() else places >= 0
    return kept, np.divmod(places[kept], page_size)


def _check_norm(name: str, norm: Norm | None, width: int, qkv: Tensor) -> None:
    if norm is not None:
        norm.check(name, width, qkv)
        norm.check_plain(name)


def _normed_twin(x: Tensor, norm: Norm | None) -> Tensor:
    return normalize_twin(x, norm) if norm else x


@triton.jit
def _move_heads(
    source: tl.tensor, bias: tl.tensor, columns: tl.tensor, live: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    factor: tl.tensor, target: tl.tensor,
    DIM: tl.constexpr, ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    """Bias, norm, rotate, multiply by `factor` and store the heads that begin at `columns`."""
    REST: tl.constexpr = DIM - ROTATED
    if ROTATED:
        first, second = load_pairs(source + columns, live, ROTATED, ADJACENT)
        if bias is not None:
            first_bias, second_bias = load_pairs(bias + columns, live, ROTATED, ADJACENT)
            first, second = first + first_bias, second + second_bias
    if REST:
        rest = load_channels(source + columns + ROTATED, live, REST)
        if bias is not None:
            rest += load_channels(bias + columns + ROTATED, live, REST)
    if gain is not None:
        gains = gain + tl.zeros_like(columns)
        squares = 0.0
        if ROTATED:
            squares += tl.sum(first * first + second * second, 1, keep_dims=True)
            first_gain, second_gain = load_pairs(gains, live, ROTATED, ADJACENT)
            first, second = first * first_gain, second * second_gain
        if REST:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
            rest *= load_channels(gains + ROTATED, live, REST)
        factor *= tl.rsqrt(squares / DIM + eps)
    if ROTATED:
        first, second = turn(first * factor, second * factor, cos, sin)
        store_pairs(target, first, second, live, ROTATED, ADJACENT)
    if REST:
        store_channels(target + ROTATED, rest * factor, live, REST)


@triton.jit
def _rotate_and_store_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor, bias: tl.tensor,
    q_gain: tl.tensor, q_eps: tl.tensor, k_gain: tl.tensor, k_eps: tl.tensor,
    v_gain: tl.tensor, v_eps: tl.tensor,
    positions: tl.tensor, angles: tl.tensor, slots: tl.tensor, kv_scales: tl.tensor,
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE_SIZE: tl.constexpr,
    V_START: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROTATED: tl.constexpr, ADJACENT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK heads of one token: queries, keys or values."""
    let_next_kernel_start(PDL)
    Q_BLOCKS: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    KV_BLOCKS: tl.constexpr = (KV_HEADS + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // (Q_BLOCKS + 2 * KV_BLOCKS)).to(tl.int64)
    block = tl.program_id(0) % (Q_BLOCKS + 2 * KV_BLOCKS)
    source = qkv + token * qkv_stride
    cos, sin, k_factor, v_factor = 1.0, 0.0, 1.0, 1.0
    if KV_HEADS:
        slot = tl.load(slots + token).to(tl.int64)
        page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE
        stored_heads = tl.where(slot >= 0, KV_HEADS, 0)
    if ROTATED:
        cos, sin = load_angles(angles, tl.load(positions + token), True, ROTATED)
    if kv_scales is not None:
        k_factor, v_factor = 1.0 / tl.load(kv_scales), 1.0 / tl.load(kv_scales + 1)
    lanes = tl.arange(0, BLOCK)[:, None].to(tl.int64)
    wait_for_previous_kernel(PDL)

    if block < Q_BLOCKS:
        heads = block * BLOCK + lanes
        _move_heads(
            source, bias, heads * KEY_DIM, heads < HEADS, q_gain, q_eps, cos, sin,
            1.0, q + (token * HEADS + heads) * KEY_DIM, KEY_DIM, ROTATED, ADJACENT,
        )  # fmt: skip
    elif KV_HEADS:
        if block < Q_BLOCKS + KV_BLOCKS:
            heads = (block - Q_BLOCKS) * BLOCK + lanes
            target = k_pool + page * K_STRIDES[0] + offset * K_STRIDES[1] + heads * K_STRIDES[2]
            _move_heads(
                source, bias, (HEADS + heads) * KEY_DIM, heads < stored_heads, k_gain, k_eps,
                cos, sin, k_factor, target, KEY_DIM, ROTATED, ADJACENT,
            )  # fmt: skip
        else:
            heads = (block - Q_BLOCKS - KV_BLOCKS) * BLOCK + lanes
            target = v_pool + page * V_STRIDES[0] + offset * V_STRIDES[1] + heads * V_STRIDES[2]
            _move_heads(
                source, bias, V_START + heads * VALUE_DIM, heads < stored_heads, v_gain, v_eps,
                cos, sin, v_factor, target, VALUE_DIM, 0, False,
            )  # fmt: skip
