"""Paged attention against dense float64 maths, with every unused slot filled with NaN."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiling import ADA, AMPERE, HOPPER, SHARED_KIB, compile_for
from kernel_checks import DEVICE, DTYPES, HALF, INTERPRETED, assert_near, ints, randn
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


LATENT = replace(
    BASE, num_kv_heads=1, head_dim=576, value_dim=512, latent=True, page_size=64, dtype=HALF
)
FP8 = torch.float8_e4m3fn


def geometry(shape, dtype, **changes):
    names = "num_heads", "num_kv_heads", "head_dim", "value_dim", "page_size"
    return replace(BASE, dtype=dtype, **dict(zip(names, shape, strict=True)), **changes)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


class Cache:
    """Random sequences in shuffled pages, the last pages of the pool among them."""

    def __init__(self, sizes, lengths, shared=0, first_keys=None, spare_pages=3, invariant=False):
        self.sizes = sizes
        self.attention = PagedAttention(sizes, DEVICE, batch_invariant=invariant)
        page_counts = [-(-length // sizes.page_size) for length in lengths]
        self.pools = self.attention.allocate_pools(sum(page_counts) + spare_pages)
        free = (torch.randperm(sum(page_counts)) + spare_pages).tolist()
        self.table = ints([[-(2**30)] * sizes.max_pages] * len(lengths))
        for row, count in enumerate(page_counts):
            self.table[row, :count] = ints([free.pop() for _ in range(count)])
        self.table[:, : shared // sizes.page_size] = self.table[
            0, : shared // sizes.page_size
        ].clone()
        self.dense = []
        for pool in self.pools[: 1 if sizes.latent else 2]:
            as_bytes(pool).fill_(255)  # NaN in every type
            dense = [randn(length, *pool.shape[2:]).to(pool.dtype) for length in lengths]
            for row, length in enumerate(lengths):
                dense[row][:shared] = dense[0][:shared]
                keys = torch.arange(first_keys[row] if first_keys else 0, length, device=DEVICE)
                pages = self.table[row, keys // sizes.page_size].long()
                as_bytes(pool)[pages, keys % sizes.page_size] = as_bytes(dense[row])[keys]
            self.dense.append(dense)
        for row, first_key in enumerate(first_keys or []):
            self.table[row, : first_key // sizes.page_size] = -(2**30)

    def transpose(self, gap):
        """Move to the engine's layout, with `gap` bytes between pages."""
        size = self.sizes.page_bytes
        memory = torch.full((len(self.pools[0]), gap + size), 255, dtype=torch.uint8, device=DEVICE)
        moved = self.attention.view_pools(memory[:, gap:], transposed=True)
        self.pools = [new.copy_(old) for new, old in zip(moved, self.pools, strict=True)]

    def attend(self, q, batch, **options):
        out = q.new_full((*q.shape[:2], self.sizes.value_dim), torch.nan)
        assert self.attention(q, *self.pools, batch, out, **options) is out
        return out

    def check(self, batch, query_counts, rows, **options):
        sizes = self.sizes
        q = randn(sum(query_counts), sizes.num_heads, sizes.head_dim, dtype=sizes.dtype)
        out = self.attend(q, batch, **options)
        for row, queries, actual in zip(
            rows, q.split(query_counts), out.split(query_counts), strict=True
        ):
            k, v = self.dense[0][row], self.dense[-1][row][..., : sizes.value_dim]
            if not len(k) and batch.plan is not None:
                continue  # padding gets zeros only without a plan
            assert_near(
                actual, reference(queries.double(), k.double(), v.double(), **options), sizes.dtype
            )


def reference(q, k, v, window=0, scale=None, soft_cap=0, sinks=None, slopes=None, kv_scales=(1, 1)):
    k, v = (
        x.repeat_interleave(q.size(1) // x.size(1), 1) * factor
        for x, factor in zip((k, v), kv_scales, strict=True)
    )
    logits = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.size(2) ** -0.5)
    keys = torch.arange(len(k), device=DEVICE)
    behind = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None] - keys
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    if slopes is not None:
        logits -= slopes.double()[:, None, None] * behind
    logits[:, (behind < 0) | (behind >= (window or len(k)))] = -torch.inf
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., : len(k)], v)


def extras(names, num_heads):
    values = {
        "window": 150,
        "soft_cap": 2.0,
        "sinks": randn(num_heads) + 4,
        "slopes": 2.0 ** -torch.arange(2, num_heads + 2, device=DEVICE),
        "kv_scales": torch.tensor([0.7, 3.0], device=DEVICE),
    }
    return {name: values[name] for name in names.split()}


def check_mixed(
    sizes, decode_lengths, chunks, window=0, spare_pages=3, invariant=False, gap=None,
    num_queries=1, **options,
):  # fmt: skip
    """`chunks` are (queries, length) pairs."""
    sizes = replace(sizes, max_queries=num_queries)
    counts = [num_queries] * len(decode_lengths) + [count for count, _ in chunks]
    lengths = decode_lengths + [length for _, length in chunks]
    first_keys = [max(n - c + 1 - window, 0) for c, n in zip(counts, lengths, strict=True)]
    cache = Cache(sizes, lengths, 0, first_keys if window else None, spare_pages, invariant)
    if gap is not None:
        cache.transpose(gap)
    spans = [
        Chunk(sum(counts[:row]), counts[row], row, lengths[row])
        for row in range(len(decode_lengths), len(lengths))
    ]
    plan = None
    if spans:
        plan = ints(cache.attention.plan(spans, sum(counts)))
        assert len(plan) <= cache.attention.max_plan_size(sum(counts))
    decoded = ints(decode_lengths) if decode_lengths else None
    batch = PagedBatch(cache.table, decoded, plan=plan, num_queries=num_queries)
    cache.check(batch, counts, range(len(lengths)), window=window, **options)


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


@pytest.mark.parametrize(
    ("shape", "each"), [*zip(SHAPES[:3], [1] * 3, strict=True), (SHAPES[0], 3)]
)
def test_shared_prefix(shape, each):
    lengths = [1088 + each, 1200, 1153, 1100, 1094]
    cache = Cache(geometry(shape, HALF, max_queries=each), lengths, shared=1088)
    rows = [3, 0, 2, 1]
    spans = [SharedPrefix(each, 3 * each, 2, 1088), Chunk(4 * each, 2 * each, 4, 1094)]
    plan = ints(cache.attention.plan(spans, 6 * each))
    padded_lengths = ints([lengths[row] for row in rows] + [0, 0])
    batch = PagedBatch(cache.table, padded_lengths, ints([*rows, 0, 0]), plan, each)
    cache.check(batch, [each] * 4 + [2 * each], [*rows, 4])


def check_drafts(sizes, num_queries, **options):
    """The drafts end a block, straddle two, and begin one. A lone sequence has its own kernel."""
    lengths = [num_queries, 0, 128, 129, 192 + num_queries, 600]
    check_mixed(sizes, lengths, [], num_queries=num_queries, **options)
    check_mixed(sizes, [321], [], num_queries=num_queries, **options)
    check_mixed(sizes, [513, 40], [(9, 70)], num_queries=num_queries, **options)


@pytest.mark.parametrize(
    ("sizes", "num_queries", "names", "invariant"),
    [
        (geometry(SHAPES[1], HALF), 4, "window sinks", False),
        (geometry(SHAPES[2], HALF, pool_dtype=FP8), 11, "slopes kv_scales", False),
        (replace(LATENT, head_dim=72, value_dim=48), 2, "soft_cap", False),
        (geometry((6, 1, 16, 16, 64), HALF), 16, "window sinks", True),
    ],
)
def test_drafts(sizes, num_queries, names, invariant):
    check_drafts(sizes, num_queries, invariant=invariant, **extras(names, sizes.num_heads))


@pytest.mark.gpu
@pytest.mark.parametrize("num_queries", [2, 4, 7, 16])
@pytest.mark.parametrize(
    ("sizes", "window", "names"),
    [
        (geometry((16, 2, 64, 64, 64), HALF), 128, "sinks"),
        (geometry(SHAPES[0], HALF), 0, ""),
        (geometry((7, 1, 128, 128, 64), HALF, pool_dtype=FP8), 64, "kv_scales soft_cap"),
        (geometry((16, 2, 256, 256, 64), HALF), 0, ""),
        (geometry((16, 2, 256, 256, 64), HALF, pool_dtype=FP8), 0, "kv_scales"),
        (geometry((16, 2, 512, 512, 64), HALF), 0, ""),
        (replace(LATENT, num_heads=32), 0, ""),
    ],
)
def test_drafts_at_real_sizes(sizes, window, names, num_queries):
    options = extras(names, sizes.num_heads) | {"window": window}
    check_drafts(sizes, num_queries, **options)
    check_mixed(sizes, [5000, 4097, 20], [], num_queries=num_queries, **options)


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (SHAPES[0], "sinks"),
        (SHAPES[1], "sinks kv_scales"),
        (SHAPES[1], "sinks window"),
        (SHAPES[2], "slopes"),
        (SHAPES[4], "soft_cap"),
        (SHAPES[5], "soft_cap slopes sinks window"),
    ],
)
def test_sinks_soft_cap_and_alibi(shape, names):
    options = extras(names, shape[0])
    check_mixed(geometry(shape, HALF), [1, 40, 600], [(9, 9), (3, 1100)], **options)


@pytest.mark.parametrize(
    ("shape", "dtype"), [(SHAPES[0], HALF), (SHAPES[1], HALF), (SHAPES[3], torch.float32)]
)
def test_fp8_pools(shape, dtype):
    sizes, options = geometry(shape, dtype, pool_dtype=FP8), extras("kv_scales", shape[0])
    check_mixed(sizes, [1, 65, 600], [(40, 100)], **options)
    check_mixed(sizes, [130], [], **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "pool_dtype", "window", "names"),
    [
        ((16, 2, 64), None, 0, "sinks"),
        ((16, 2, 64), None, 128, "sinks"),
        ((5, 1, 64), None, 64, ""),
        ((16, 2, 64), None, 63, "slopes"),
        ((6, 2, 64), FP8, 1000, "kv_scales"),
        ((16, 2, 64), FP8, 0, "kv_scales sinks"),
        ((16, 2, 64), FP8, 128, "kv_scales sinks"),
        ((16, 2, 64), FP8, 63, "kv_scales slopes"),
        ((7, 1, 128), None, 333, "soft_cap kv_scales"),
        ((8, 2, 128), FP8, 0, "kv_scales"),
        ((16, 2, 256), None, 0, ""),
        ((4, 2, 256), None, 1024, "soft_cap"),
        ((6, 1, 256), FP8, 200, "kv_scales sinks"),
        ((16, 2, 512), None, 0, ""),
        ((4, 1, 512), None, 700, "soft_cap sinks"),
        ((16, 2, 512), FP8, 0, "kv_scales"),
    ],
)
def test_each_of_hoppers_tilings(heads, pool_dtype, window, names):
    sizes = geometry((*heads, heads[2], 64), HALF, pool_dtype=pool_dtype)
    options = extras(names, heads[0])
    chunks = [(1, 1), (13, 13), (70, 200), (2, 129), (1500, 1500), (1700, 2777)]
    check_mixed(sizes, [1, 64, 65, 1088, 5000, 0, 300], chunks, window, **options)
    check_mixed(sizes, [], [(3, 5100), (40, 3001)], window, **options)  # whose keys are split


@pytest.mark.parametrize(
    "sizes",
    [
        replace(LATENT, num_heads=16),
        replace(LATENT, num_heads=24, pool_dtype=FP8),
        replace(LATENT, num_heads=32),
        replace(LATENT, num_heads=16, head_dim=640, page_size=16),
        replace(LATENT, head_dim=72, value_dim=48, page_size=16, dtype=torch.float32),
        geometry((4, 2, 512, 512, 64), HALF),
    ],
)
def test_latent_rows_and_wide_heads(sizes):
    check_mixed(sizes, [1, 200, 64], [(5, 70)], scale=0.07)


@pytest.mark.parametrize("names", ["", "window soft_cap sinks slopes kv_scales"])
def test_batch_invariant_kernels_are_right(names):
    sizes = geometry(SHAPES[5], HALF)
    check_mixed(sizes, [1, 257, 4200], [(20, 270)], invariant=True, **extras(names, 4))


def test_fp8_pools_are_not_batch_invariant():
    with pytest.raises(ValueError, match="pool_dtype must not be FP8"):
        PagedAttention(geometry(SHAPES[0], HALF, pool_dtype=FP8), DEVICE, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((32, 8, 128, 128, 64), ""),
        ((9, 3, 64, 64, 16), "slopes"),
        ((8, 4, 256, 256, 64), "window soft_cap sinks"),
        ((8, 2, 512, 512, 64), ""),
    ],
)
def test_a_query_gets_the_same_bits_decoded_or_in_any_chunk(shape, names):
    sizes, length = geometry(shape, HALF, max_queries=16), 5000
    sizes = replace(sizes, max_pages=400)
    cache, options = Cache(sizes, [length], invariant=True), extras(names, shape[0])
    q = randn(length, sizes.num_heads, sizes.head_dim, dtype=HALF)

    def chunk(start, end):
        plan = ints(cache.attention.plan([Chunk(0, end - start, 0, end)], end - start))
        return cache.attend(q[start:end], PagedBatch(cache.table, plan=plan), **options)

    whole = chunk(0, length)
    for start, end in [(3, 5), (61, 700), (255, 258), (4090, 4999)]:
        assert torch.equal(chunk(start, end), whole[start:end])
    for positions in ([4999], [0, 63, 64, 255, 256, 1000, 4095, 4096, 4500]):
        batch = PagedBatch(cache.table, ints(positions) + 1, ints([0] * len(positions)))
        assert torch.equal(cache.attend(q[positions], batch, **options), whole[positions])
    for each in (2, 5, 16):
        lengths = ints([16, 129, 257, 2049, 5000])
        positions = (lengths[:, None] - each + torch.arange(each, device=DEVICE)).flatten()
        batch = PagedBatch(cache.table, lengths, lengths * 0, num_queries=each)
        assert torch.equal(cache.attend(q[positions], batch, **options), whole[positions])


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "sizes", "invariant"),
    [
        (AMPERE, geometry(SHAPES[0], HALF, pool_dtype=FP8), False),
        (HOPPER, geometry(SHAPES[0], HALF, pool_dtype=FP8), False),
        (HOPPER, geometry((16, 2, 64, 64, 64), HALF, pool_dtype=FP8), False),
        (ADA, replace(LATENT, num_heads=128), False),
        (HOPPER, replace(LATENT, num_heads=16), False),
        (HOPPER, replace(LATENT, num_heads=16, head_dim=640), False),
        (HOPPER, geometry((16, 2, 512, 512, 64), HALF), False),
        (ADA, geometry((16, 2, 512, 512, 64), HALF), False),
        (ADA, geometry(SHAPES[0], HALF), True),
    ],
)
def test_fits_in_shared_memory(gpu, sizes, invariant, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)
    cache = Cache(sizes, [5, 5], invariant=invariant)
    plan = ints(cache.attention.plan([Chunk(1, 5, 1, 5)], 6))
    q = randn(6, sizes.num_heads, sizes.head_dim, dtype=sizes.dtype)
    cache.attend(q, PagedBatch(cache.table, ints([5]), plan=plan), **extras("sinks", q.size(1)))
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10
    if gpu is HOPPER:  # the older matmul instructions would take two or three times as long
        assert "wgmma" in compiled[0].asm["ptx"]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("shape", "pool_dtype", "names"),
    [((16, 2, 64, 64, 64), None, "window sinks"), ((4, 2, 256, 256, 64), FP8, "window soft_cap")],
)
def test_windows_and_caps_take_hoppers_kernels(shape, pool_dtype, names, monkeypatch):
    compiled = compile_for(HOPPER, monkeypatch)
    cache = Cache(geometry(shape, HALF, pool_dtype=pool_dtype), [5, 5])
    batch = PagedBatch(
        cache.table, ints([5]), plan=ints(cache.attention.plan([Chunk(1, 5, 1, 5)], 6))
    )
    cache.attend(randn(6, shape[0], shape[2], dtype=HALF), batch, **extras(names, shape[0]))
    assert [kernel.name for kernel in compiled[:2]] == [
        "hopper_prefill_kernel",
        "hopper_decode_kernel",
    ]
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[90] << 10


@settings(max_examples=15)
@given(
    shape=st.sampled_from(SHAPES[:2]),
    decode_lengths=st.lists(st.integers(1, 400), max_size=8),
    chunks=st.lists(st.tuples(st.integers(1, 90), st.integers(0, 300)), min_size=1, max_size=3),
)
def test_any_mix(shape, decode_lengths, chunks):
    chunks = [(count, count + before) for count, before in chunks]
    check_mixed(geometry(shape, HALF), decode_lengths, chunks)


on_the_twin = pytest.mark.skipif(DEVICE != "cpu" or INTERPRETED, reason="only it transposes keys")


@on_the_twin
@settings(max_examples=60)
@given(
    shape=st.sampled_from(SHAPES),
    dtype=st.sampled_from(DTYPES),
    decode_lengths=st.lists(st.integers(1, 400), min_size=1, max_size=6),
    chunks=st.lists(st.sampled_from([(1, 70), (5, 5), (30, 200)]), max_size=2),
    gap=st.sampled_from([0, 16, 7680]),
    names=st.sampled_from(["", "", "window", "sinks", "soft_cap", "slopes", "kv_scales"]),
)
def test_transposed_keys(shape, dtype, decode_lengths, chunks, gap, names):
    check_mixed(geometry(shape, dtype), decode_lengths, chunks, gap=gap, **extras(names, shape[0]))


@on_the_twin
def test_bags_past_the_budget_are_listed_anew(monkeypatch):
    monkeypatch.setattr("octavo_kernels.attention.gathers._MAX_KEPT_ROWS", 4000)
    check_mixed(geometry(SHAPES[1], torch.float32), [100, 300, 900], [], gap=0)


@on_the_twin
@pytest.mark.parametrize("offset", [-40.0, 40.0])
def test_large_logits_of_transposed_keys_are_not_rounded(offset):
    sizes = geometry(SHAPES[1], torch.bfloat16)
    cache = Cache(sizes, [150, 100])
    for keys in (cache.pools[0], *cache.dense[0]):
        keys[..., 0] = offset  # with the queries', this moves every logit by 200
    cache.transpose(0)
    q = randn(2, sizes.num_heads, sizes.head_dim, dtype=sizes.dtype)
    q[..., 0] = 40.0
    out = cache.attend(q, PagedBatch(cache.table, ints([150, 100])))
    for row, (k, v) in enumerate(zip(*cache.dense, strict=True)):
        assert_near(out[[row]], reference(q[[row]].double(), k.double(), v.double()), sizes.dtype)


@pytest.mark.gpu
def test_realistic_batch_at_the_end_of_a_pool_past_int32():
    sizes = replace(geometry((32, 8, 128, 128, 64), torch.bfloat16), max_batch=256, max_pages=512)
    lengths = [*torch.randint(1, 1500, (200,)).tolist(), 30000]
    chunks = [(2500, 2500), (700, 5000), (50, 20000), (33, 33)]
    check_mixed(sizes, lengths, chunks, spare_pages=2**31 // (64 * 8 * 128) + 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_batch_follows_changes_in_place(mode):
    with mode():
        cache = Cache(BASE, [40, 70, 40])
        whole, lengths, rows = cache.dense, ints([20]), ints([0])

        def plan_for(row, length):
            return ints(cache.attention.plan([Chunk(1, 3, row, length)], 4))

        def check(*sequences):
            cache.dense = [[each[row][:length] for row, length in sequences] for each in whole]
            cache.check(batch, [1, 3], [0, 1])

        batch = PagedBatch(cache.table, lengths, rows, plan_for(1, 70))
        check((0, 20), (1, 70))
        lengths += 15
        check((0, 35), (1, 70))
        rows += 1
        check((1, 35), (1, 70))
        batch.plan.copy_(plan_for(0, 33))
        check((1, 35), (0, 33))
        cache.table[0] = cache.table[2]
        check((1, 35), (2, 33))
        cache.table[1] = cache.table[2]
        check((2, 35), (2, 33))


def test_a_window_past_int32_hides_nothing():
    cache = Cache(BASE, [40])
    cache.check(PagedBatch(cache.table, ints([40])), [1], [0], window=2**40)


@on_the_twin
@pytest.mark.parametrize(("length", "row"), [(-3, 0), (2000, 0), (3, -1), (3, 1)])
def test_refuses_lengths_and_rows_outside_the_table(length, row):
    cache = Cache(BASE, [3])
    with pytest.raises(ValueError, match=r"^batch\.(lengths|table) "):
        cache.attend(randn(1, 4, 32), PagedBatch(cache.table, ints([length]), ints([row])))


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
        ("soft_cap", lambda call: call.update(soft_cap=-1.0)),
        ("sinks", lambda call: call.update(sinks=randn(3))),
        ("window", lambda call: call.update(window=-1)),
        ("batch.table", lambda call: call.update(batch=PagedBatch(ints([[0], [0]]), ints([1, 1])))),
        (
            "batch.lengths",
            lambda call: call.update(batch=replace(call["batch"], lengths=ints([1]))),
        ),
        (
            "batch.num_queries",
            lambda call: call.update(batch=replace(call["batch"], num_queries=2)),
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
