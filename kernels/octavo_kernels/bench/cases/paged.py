"""Attention over cached state: pages of K and V, MLA, DeepSeek-V4's rows, and the delta rule."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

import octavo_kernels as ops
from octavo_kernels.bench.cases.case import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    Call,
    Case,
    ints,
    randn,
    random_subsets,
)

LLAMA = ops.PagedGeometry(
    num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, value_dim=HEAD_DIM,
    page_size=64, max_pages=512, max_batch=256, dtype=torch.bfloat16,
)  # fmt: skip
_FP8 = replace(LLAMA, pool_dtype=torch.float8_e4m3fn)
_MLA = replace(LLAMA, num_heads=16, num_kv_heads=1, head_dim=576, value_dim=512, latent=True)
_GPT_OSS = replace(LLAMA, num_heads=64, head_dim=64, value_dim=64)
_GEMMA = replace(LLAMA, num_heads=16, head_dim=256, value_dim=256)
_QWEN3_5 = replace(_GEMMA, num_kv_heads=2)
_OTHER_HEADS = {  # and their windows
    "heads of 64": (_GPT_OSS, 0),
    "heads of 64, window 128": (_GPT_OSS, 128),
    "heads of 256": (_QWEN3_5, 0),
    "heads of 256, window 1024": (_GEMMA, 1024),
    "heads of 512": (replace(_QWEN3_5, head_dim=512, value_dim=512), 0),
}
_DECODES = {
    "1 x 8192": [8192],
    "32 x 2048": [2048] * 32,
    "256 x 1024": [1024] * 256,
    "32 x 8192": [8192] * 32,
    "1 x 32768 + 63 x 200": [32768] + [200] * 63,
}
# DeepSeek-V4-Flash's layers that compress four tokens to a row
_V4_HEADS, _V4_WIDTH, _INDEXER_WIDTH, _WINDOW, _RATIO, _TOP_K = 64, 512, 128, 128, 4, 512
_V4_PAGES, _V4_PAGE_SIZE = 32768, 32
_KEY_HEADS, _VALUE_HEADS, _STATE_DIM = 16, 32, 128  # Qwen3.5-4B's delta rule


def cases() -> Iterator[Case]:
    for kind, sizes in (("", LLAMA), ("FP8 KV ", _FP8), ("MLA ", _MLA)):
        token_bytes = sizes.page_bytes / sizes.page_size
        pair_flop = 2 * sizes.num_heads * (sizes.head_dim + sizes.value_dim)
        for name, lengths in _DECODES.items():
            prepare, keys = partial(_attention, sizes, lengths, 1), sum(lengths)
            yield Case(
                f"{kind}decode attention {name}", prepare, keys * token_bytes, keys * pair_flop
            )
        for count, length in ((4, 4096), (1, 16384)) if sizes is LLAMA else ((4, 4096),):
            prepare, keys = partial(_attention, sizes, [length] * count, length), count * length
            name = f"{kind}prefill attention {count} x {length}"
            yield Case(name, prepare, keys * token_bytes, keys * length / 2 * pair_flop)
    for name, (sizes, window) in _OTHER_HEADS.items():
        yield from _head_cases(name, sizes, window)
    for count, each in ((1, 1), (32, 1), (1, 2048)):
        for length in (8192, 131072):
            yield from _v4_cases(count, each, length)
    for count, each in ((1, 1), (32, 1), (1, 8192)):
        state, tokens = _VALUE_HEADS * _STATE_DIM**2, count * each
        num_bytes = 8 * count * state + 4 * tokens * (_KEY_HEADS + _VALUE_HEADS) * _STATE_DIM
        prepare = partial(_delta_rule, count, each)
        yield Case(f"delta rule, {count} x {each} tokens", prepare, num_bytes, 6 * tokens * state)


def _head_cases(name: str, sizes: ops.PagedGeometry, window: int) -> Iterator[Case]:
    token_bytes, pair_flop = (
        sizes.page_bytes / sizes.page_size,
        4 * sizes.num_heads * sizes.head_dim,
    )
    prepare, keys = partial(_attention, sizes, [2048] * 32, 1, window), 32 * (window or 2048)
    yield Case(f"{name}: decode 32 x 2048", prepare, keys * token_bytes, keys * pair_flop)
    prepare, reach = partial(_attention, sizes, [8192], 8192, window), window or 8192
    pairs = reach * (8192 - reach / 2)
    yield Case(f"{name}: prefill 1 x 8192", prepare, 8192 * token_bytes, pairs * pair_flop)


def _attention(
    sizes: ops.PagedGeometry, lengths: list[int], num_queries: int, window: int = 0
) -> Call:
    live = torch.arange(sizes.max_pages) * sizes.page_size < torch.tensor(lengths)[:, None]
    pages = torch.randperm(int(live.sum()))
    table = ints(torch.zeros_like(live, dtype=pages.dtype).masked_scatter(live, pages))
    attention = ops.PagedAttention(sizes, table.device)
    k_pool, v_pool = (x.copy_(randn(*x.shape)) for x in attention.allocate_pools(len(pages)))
    q = randn(len(lengths) * num_queries, sizes.num_heads, sizes.head_dim)
    batch = ops.PagedBatch(table, ints(lengths))
    if num_queries > 1:
        chunks = [
            ops.Chunk(row * num_queries, num_queries, row, n) for row, n in enumerate(lengths)
        ]
        batch = ops.PagedBatch(table, plan=ints(attention.plan(chunks, len(q))))
    out = q.new_empty(*q.shape[:2], sizes.value_dim)
    scales = q.new_ones(2, dtype=torch.float32) if sizes.pool_dtype else None
    return partial(attention, q, k_pool, v_pool, batch, out, window=window, kv_scales=scales)


def _v4_cases(count: int, each: int, length: int) -> Iterator[Case]:
    """`count` sequences of `length` tokens, the last `each` of which are queries."""
    tokens, rows = count * each, length // _RATIO
    name = f"{count} x {each} tokens at {length // 1024}k"
    # Attention has two matmuls, and moves queries and outputs. The indexer has one, and queries.
    for kind, build, width, rows_read, matmuls, pairs in (
        ("attention", _top_k_attention, _V4_WIDTH, _WINDOW + _TOP_K, 2, _WINDOW + _TOP_K),
        ("indexer", _indexer, _INDEXER_WIDTH, rows, 1, rows - each / _RATIO / 2),
    ):
        pool = cache(partial(randn, _V4_PAGES, _V4_PAGE_SIZE, width))  # each call has other pages
        yield Case(
            f"V4 {kind}, {name}",
            partial(build, pool, count, each, length),
            2 * width * (count * rows_read + tokens * _V4_HEADS * matmuls),
            2 * matmuls * tokens * _V4_HEADS * pairs * width,
        )


def _v4_rows(pool: Tensor, count: int, rows: int) -> ops.PagedRows:
    return ops.PagedRows(pool, ints(torch.randint(len(pool), (count, rows // pool.size(1)))))


def _v4_places(count: int, each: int, length: int) -> tuple[Tensor, Tensor]:
    """Each token's position and sequence."""
    positions = torch.arange(length - each, length).repeat(count)
    return ints(positions), ints(torch.arange(count).repeat_interleave(each))


def _top_k_attention(pool: Callable[[], Tensor], count: int, each: int, length: int) -> Call:
    positions, sequences = _v4_places(count, each, length)
    return partial(
        ops.compressed_attention, randn(count * each, _V4_HEADS, _V4_WIDTH), positions,
        _v4_rows(pool(), count, length), _WINDOW, randn(_V4_HEADS, dtype=torch.float32),
        sequences=sequences, compressed=_v4_rows(pool(), count, length // _RATIO), ratio=_RATIO,
        chosen=random_subsets(count * each, _TOP_K, (length - each) // _RATIO),
    )  # fmt: skip


def _indexer(pool: Callable[[], Tensor], count: int, each: int, length: int) -> Call:
    positions, sequences = _v4_places(count, each, length)
    q, weights = randn(count * each, _V4_HEADS, _INDEXER_WIDTH), randn(count * each, _V4_HEADS)
    keys = _v4_rows(pool(), count, length // _RATIO)
    return partial(
        ops.choose_rows, q, weights, keys, positions, _TOP_K, ratio=_RATIO, sequences=sequences
    )


def _delta_rule(count: int, each: int) -> Call:
    tokens, slots = count * each, ints(range(count))
    qkv = randn(tokens, (2 * _KEY_HEADS + _VALUE_HEADS) * _STATE_DIM)
    gates = ops.DeltaGates(*randn(2, tokens, _VALUE_HEADS), *randn(2, _VALUE_HEADS).float())
    states = randn(count, _VALUE_HEADS, _STATE_DIM, _STATE_DIM, dtype=torch.float32)
    batch = ops.StateBatch(ints(range(0, tokens + 1, each)), slots, slots, decode_only=each == 1)
    return partial(ops.gated_delta_rule, qkv, gates, states, batch)
