"""Paged attention against dense float64 maths, with every unused slot filled with NaN."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_checks import DEVICE, DTYPES, HALF, assert_near, ints, randn
from octavo_kernels import Chunk, PagedAttention, PagedBatch, PagedGeometry, SharedPrefix

BASE = PagedGeometry(
    num_heads=4, num_kv_heads=2, head_dim=32, value_dim=32,
    page_size=16, max_pages=80, max_batch=16, dtype=torch.float32,
)  # fmt: skip
SHAPES = [  # query heads, KV heads, key width, value width, page size
    (8, 2, 128, 128, 64),
    (9, 3, 64, 64, 64),
    (7, 1, 80, 80, 16),
    (2, 2, 96, 48, 32),
    (2, 1, 256, 256, 128),
    (4, 4, 16, 16, 64),
]


def geometry(shape, dtype):
    names = "num_heads", "num_kv_heads", "head_dim", "value_dim", "page_size"
    return replace(BASE, dtype=dtype, **dict(zip(names, shape, strict=True)))


class Cache:
    """Random sequences in shuffled pages, the last pages of the pool among them."""

    def __init__(self, sizes, lengths, shared=0, first_keys=None, spare_pages=3):
        self.sizes, self.attention = sizes, PagedAttention(sizes, DEVICE)
        page_counts = [-(-length // sizes.page_size) for length in lengths]
        self.pools = self.attention.allocate_pools(sum(page_counts) + spare_pages)
        free = (torch.randperm(sum(page_counts)) + spare_pages).tolist()
        self.table = ints([[-(2**30)] * sizes.max_pages] * len(lengths))
        for row, count in enumerate(page_counts):
            self.table[row, :count] = ints([free.pop() for _ in range(count)])
        self.table[:, : shared // sizes.page_size] = self.table[
            0, : shared // sizes.page_size
        ].clone()
        self.dense = [[], []]
        for pool, dense in zip(self.pools, self.dense, strict=True):
            pool.fill_(torch.nan)
            for row, length in enumerate(lengths):
                dense.append(randn(length, *pool.shape[2:], dtype=sizes.dtype))
                dense[row][:shared] = dense[0][:shared]
                keys = torch.arange(first_keys[row] if first_keys else 0, length, device=DEVICE)
                pages = self.table[row, keys // sizes.page_size].long()
                pool[pages, keys % sizes.page_size] = dense[row][keys]
        for row, first_key in enumerate(first_keys or []):
            self.table[row, : first_key // sizes.page_size] = -(2**30)

    def check(self, batch, query_counts, rows, window=0, scale=None):
        sizes = self.sizes
        q = randn(sum(query_counts), sizes.num_heads, sizes.head_dim, dtype=sizes.dtype)
        out = q.new_full((*q.shape[:2], sizes.value_dim), torch.nan)
        assert self.attention(q, *self.pools, batch, out, window=window, scale=scale) is out
        for row, queries, actual in zip(
            rows, q.split(query_counts), out.split(query_counts), strict=True
        ):
            k, v = (dense[row].double().repeat_interleave(sizes.group, 1) for dense in self.dense)
            logits = torch.einsum("qhd,khd->hqk", queries.double(), k) * (
                scale or sizes.head_dim**-0.5
            )
            keys = torch.arange(len(k), device=DEVICE)
            behind = torch.arange(len(k) - len(queries), len(k), device=DEVICE)[:, None] - keys
            logits[:, (behind < 0) | (behind >= (window or len(k)))] = -torch.inf
            assert_near(actual, torch.einsum("hqk,khd->qhd", logits.softmax(-1), v), sizes.dtype)


def check_mixed(sizes, decode_lengths, chunks, window=0, scale=None, **cache_options):
    """`chunks` are (queries, length) pairs."""
    counts = [1] * len(decode_lengths) + [count for count, _ in chunks]
    lengths = decode_lengths + [length for _, length in chunks]
    first_keys = [max(n - c + 1 - window, 0) for c, n in zip(counts, lengths, strict=True)]
    cache = Cache(sizes, lengths, first_keys=first_keys if window else None, **cache_options)
    spans = [
        Chunk(sum(counts[:row]), counts[row], row, lengths[row])
        for row in range(len(decode_lengths), len(lengths))
    ]
    plan = None
    if spans:
        plan = ints(cache.attention.plan(spans, sum(counts)))
        assert len(plan) <= cache.attention.max_plan_size(sum(counts))
    batch = PagedBatch(cache.table, ints(decode_lengths) if decode_lengths else None, plan=plan)
    cache.check(batch, counts, range(len(lengths)), window, scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_decode(shape, dtype):
    check_mixed(geometry(shape, dtype), [1, 300, 0, 64, 65, 7, 0], [])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill(shape, dtype):
    check_mixed(geometry(shape, dtype), [], [(1, 1), (13, 13), (70, 200), (2, 129)])


@pytest.mark.parametrize("window", [1, 24, 150])
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_window_and_scale(shape, window):
    chunks = [(100, 100), (37, 300)]
    check_mixed(geometry(shape, HALF), [5, 260, 151], chunks, window, scale=0.3)


@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_few_queries_over_a_long_context(shape, window):
    check_mixed(geometry(shape, HALF), [1100], [(3, 1270)], window)


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_shared_prefix(shape):
    lengths = [1089, 1200, 1153, 1100, 1090]
    cache = Cache(geometry(shape, HALF), lengths, shared=1088)
    rows = [3, 0, 2, 1]
    spans = [SharedPrefix(1, 3, 2, 1088), Chunk(4, 2, 4, 1090)]
    plan = ints(cache.attention.plan(spans, 6))
    padded_lengths = ints([lengths[row] for row in rows] + [0, 0])
    batch = PagedBatch(cache.table, padded_lengths, ints([*rows, 0, 0]), plan)
    cache.check(batch, [1, 1, 1, 1, 2], [*rows, 4])


@settings(max_examples=15)
@given(
    shape=st.sampled_from(SHAPES[:2]),
    decode_lengths=st.lists(st.integers(1, 400), max_size=8),
    chunks=st.lists(st.tuples(st.integers(1, 90), st.integers(0, 300)), min_size=1, max_size=3),
)
def test_any_mix(shape, decode_lengths, chunks):
    chunks = [(count, count + before) for count, before in chunks]
    check_mixed(geometry(shape, HALF), decode_lengths, chunks)


@pytest.mark.gpu
def test_realistic_batch_at_the_end_of_a_pool_past_int32():
    sizes = replace(geometry((32, 8, 128, 128, 64), torch.bfloat16), max_batch=256, max_pages=512)
    lengths = [*torch.randint(1, 1500, (200,)).tolist(), 30000]
    chunks = [(2500, 2500), (700, 5000), (50, 20000), (33, 33)]
    check_mixed(sizes, lengths, chunks, spare_pages=2**31 // (64 * 8 * 128) + 1)


def test_no_queries():
    cache = Cache(BASE, [3])
    empty = randn(0, 4, 32)
    assert cache.attention(empty, *cache.pools, PagedBatch(cache.table, ints([])), empty) is empty


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda call: call.update(q=randn(2, 4, 16))),
        ("q", lambda call: call.update(q=randn(2, 4, 32, dtype=torch.float16))),
        ("out", lambda call: call.update(out=randn(1, 4, 32))),
        ("k_pool", lambda call: call.update(k_pool=randn(5, 8, 2, 32))),
        ("v_pool", lambda call: call.update(v_pool=call["v_pool"][1:])),
        ("scale", lambda call: call.update(scale=float("nan"))),
        ("window", lambda call: call.update(window=-1)),
        ("batch.table", lambda call: call.update(batch=PagedBatch(ints([[0], [0]]), ints([1, 1])))),
        (
            "batch.lengths",
            lambda call: call.update(batch=replace(call["batch"], lengths=ints([1]))),
        ),
        ("batch.plan", lambda call: call.update(batch=replace(call["batch"], plan=ints([0])))),
    ],
)
def test_refuses_mismatched_arguments(name, change):
    cache = Cache(BASE, [3, 4])
    call = {
        "q": randn(2, 4, 32),
        "out": randn(2, 4, 32),
        "batch": PagedBatch(cache.table, ints([3, 4])),
    }
    call["k_pool"], call["v_pool"] = cache.pools
    change(call)
    with pytest.raises(ValueError, match=f"^{name} "):
        cache.attention(**call)


@pytest.mark.parametrize(
    "change",
    [
        {"num_heads": 3},
        {"head_dim": 0},
        {"value_dim": 520},
        {"latent": True},
        {"pool_dtype": torch.int8},
        {"page_size": 24},
        {"dtype": torch.int8},
    ],
)
def test_refuses_bad_geometry(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        replace(BASE, **change)


@pytest.mark.parametrize(
    "spans",
    [
        [Chunk(0, 5, 0, 4)],
        [SharedPrefix(0, 5, 0, 17)],
        [Chunk(6, 5, 0, 5)],
        [Chunk(0, 5, 0, 10**6)],
        [Chunk(0, 5, 0, 5), Chunk(4, 2, 1, 2)],
    ],
)
def test_refuses_bad_spans(spans):
    with pytest.raises(ValueError, match=r"^spans "):
        PagedAttention(BASE, DEVICE).plan(spans, 10)
