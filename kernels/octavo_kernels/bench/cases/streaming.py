"""Ops that read and write each value once, beside a plain copy."""

from collections.abc import Iterator
from functools import partial

import octavo_kernels as ops
from octavo_kernels.bench.cases.case import (
    HEAD_DIM,
    HEADS,
    INNER,
    KV_HEADS,
    WIDTH,
    Call,
    Case,
    ints,
    randn,
)
from octavo_kernels.bench.cases.paged import LLAMA

_TOKENS, _SEQUENCES = 8192, 4
_QK_WIDTH, _QKV_WIDTH = ((HEADS + parts * KV_HEADS) * HEAD_DIM for parts in (1, 2))
_MLA_HEADS, _LATENT, _ROTATED = 16, 512, 64


def cases() -> Iterator[Case]:
    for name, prepare, token_bytes in (
        ("PyTorch's copy", lambda: randn(_TOKENS, _QKV_WIDTH).clone, 4 * _QKV_WIDTH),
        ("RoPE + store", _store, 4 * _QKV_WIDTH),
        ("RoPE", _rope, 4 * _QK_WIDTH),
        ("RoPE, adjacent, in place", partial(_rope, adjacent=True, in_place=True), 4 * _QK_WIDTH),
        ("RoPE, ragged, no table", _computed_rope, 4 * _QK_WIDTH),
        ("RoPE + FP8 for MLA", _quantize, 3 * (_MLA_HEADS + 1) * (_LATENT + _ROTATED)),
        ("bias + split", partial(_split, head_major=False), 4 * _QKV_WIDTH),
        ("bias + split, head-major", partial(_split, head_major=True), 4 * _QKV_WIDTH),
        ("residual + norm", _normalize, 8 * WIDTH),
        ("gated SiLU", _activate, 6 * INNER),
    ):
        yield Case(f"{name}, {_TOKENS} tokens", prepare, _TOKENS * token_bytes)


def _store() -> Call:
    qkv, places = randn(_TOKENS, _QKV_WIDTH), ints(range(_TOKENS))
    pools = ops.PagedAttention(LLAMA, qkv.device).allocate_pools(_TOKENS // LLAMA.page_size)
    angles = ops.Frequencies.plain(HEAD_DIM).table(_TOKENS, qkv.device)
    return partial(ops.rotate_and_store, qkv, *pools, places, places, angles)


def _rope(**options: bool) -> Call:
    q, k = (randn(_TOKENS, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS))
    angles = ops.Frequencies.plain(HEAD_DIM).table(_TOKENS, q.device)
    return partial(ops.apply_rope, q, k, positions=ints(range(_TOKENS)), angles=angles, **options)


def _computed_rope() -> Call:
    q, k = (randn(_TOKENS, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS))
    offsets = ints(range(0, _TOKENS + 1, _TOKENS // _SEQUENCES))
    positions = ops.RaggedPositions(offsets, starts=offsets[:-1])
    angles = ops.Frequencies.plain(HEAD_DIM).to(q.device)
    return partial(ops.apply_rope, q, k, positions=positions, angles=angles)


def _quantize() -> Call:
    q_latent, q_rope = (randn(_TOKENS, _MLA_HEADS, width) for width in (_LATENT, _ROTATED))
    parts = q_latent, q_rope, randn(_TOKENS, _LATENT), randn(_TOKENS, _ROTATED)
    angles = ops.Frequencies.plain(_ROTATED).table(_TOKENS, q_rope.device)
    return partial(ops.rotate_and_quantize, *parts, ints(range(_TOKENS)), angles, adjacent=True)


def _split(head_major: bool) -> Call:
    qkv, bias = randn(_SEQUENCES, _TOKENS // _SEQUENCES, _QKV_WIDTH), randn(_QKV_WIDTH)
    return partial(ops.split_qkv, qkv, HEADS, KV_HEADS, HEAD_DIM, bias=bias, head_major=head_major)


def _normalize() -> Call:
    x, residual = randn(2, _TOKENS, WIDTH)
    return partial(ops.normalize, x, ops.Norm(randn(WIDTH), 1e-5), residual)


def _activate() -> Call:
    return partial(ops.activate, randn(_TOKENS, 2 * INNER), "silu", gated=True)
