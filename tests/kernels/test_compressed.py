"""DeepSeek's attention, compressor, indexer and their helpers against dense float64 maths."""

import math
import random
from itertools import accumulate

import pytest
import torch

from compiling import GPUS, SHARED_KIB, compile_for
from kernel_checks import DEVICE, HALF, INTERPRETED, assert_near, ints, randn, reference_norm
from octavo_kernels import (
    Drafts,
    HyperConnection,
    Norm,
    PagedRows,
    Pending,
    Ring,
    choose_rows,
    compress,
    compressed_attention,
    gather_streams,
    grouped_linear,
    grouped_projection,
    packed_row_bytes,
    quantize_q8_0,
    round_for_indexer,
    sparse_latent_attention,
    spread_streams,
    store_rows,
    unpack_rows,
)

FP8 = torch.float8_e4m3fn
on_gpu = pytest.mark.gpu


def poisoned(*shape, dtype):
    """All bits set is NaN in every float type."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.full(size, 255, dtype=torch.uint8, device=DEVICE).view(dtype)


def paged(sequences, page_size, freed=None):
    """Each sequence's rows on shuffled pages that lie apart. Its first `freed` rows are gone."""
    counts = [math.ceil(len(rows) / page_size) for rows in sequences]
    pool = poisoned(sum(counts) + 1, 2, page_size, sequences[0].size(1), dtype=sequences[0].dtype)
    table = torch.full((len(counts), max(counts) + 1), 2**30, dtype=torch.int32, device=DEVICE)
    pages = ints(torch.randperm(sum(counts)) + 1).split(counts)
    for index, rows in enumerate(sequences):
        first = freed[index] if freed else 0
        table[index, first // page_size : counts[index]] = pages[index][first // page_size :]
        at = torch.arange(first, len(rows), device=DEVICE)
        where = pages[index][at // page_size], 1, at % page_size
        pool.view(torch.uint8)[where] = rows[first:].view(torch.uint8)
    return PagedRows(pool[:, 1], table)


def packed(rows, rotated_dim):
    size = packed_row_bytes(rows.size(1), rotated_dim, rows.dtype)
    pool = poisoned(1, len(rows), size, dtype=torch.uint8)
    store_rows(rows, pool, ints(range(len(rows))), rotated_dim=rotated_dim)
    return pool[0]


def nearest(blocks, values, floor):
    """Scale by a power of two, and take the nearest of `values`, or at a tie the even one."""
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=floor)
    scales = (peaks / values[-1]).log2().sub(1e-12).ceil().cpu().exp2().to(DEVICE)  # exactly
    odd = torch.arange(len(values), device=DEVICE) % 2
    distances = ((blocks.abs() / scales)[..., None] - values).abs() + 1e-13 * odd
    return values[distances.argmin(-1)] * scales * blocks.sign()


def rounded_to_fp8(rows, rotated_dim):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).double().to(DEVICE)
    body, tail = rows.double().split([rows.size(1) - rotated_dim, rotated_dim], 1)
    return torch.cat([*(nearest(block, values, 1e-4) for block in body.split(64, 1)), tail], 1)


def softmax_over(q, keys, values, scale, bias=0.0, sinks=None):
    logits = q.double() @ keys.double().T * scale + bias
    sinks = torch.full((len(q),), -1e300, dtype=torch.double) if sinks is None else sinks
    return torch.cat([logits, sinks.to(logits)[:, None]], 1).softmax(1)[:, :-1] @ values.double()


def places(chunks):
    """(first position, tokens) for each sequence, then two padding tokens."""
    tokens = [(b, p) for b, (first, n) in enumerate(chunks) for p in range(first, first + n)]
    return tuple(map(list, zip(*tokens, (-1, 0), (-1, 77), strict=True)))


def random_choices(positions, ratio, k):
    """With negative, future and repeated entries."""
    return ints([[random.randint(-2, p // ratio + 2) for _ in range(k)] for p in positions])


def check_attention(dtype, heads, width, window, ratio, chunks, choice, rotated_dim=None, k=40):
    random.seed(0)
    sequences, positions = places(chunks)
    recent, far = (
        [randn((first + n) // r + 1, width, dtype=dtype) for first, n in chunks] for r in (1, ratio)
    )
    kept = recent, far
    if rotated_dim is not None:
        kept = [[packed(rows, rotated_dim) for rows in each] for each in kept]
        recent, far = ([unpack_rows(x, width, rotated_dim, dtype) for x in each] for each in kept)
    q, sinks = randn(len(positions), heads, width, dtype=dtype, scale=2.0), randn(heads) + 3
    sinks[0] = -math.inf
    options = {"sequences": ints(sequences), "rotated_dim": rotated_dim or 0}
    if choice != "none":
        options |= {"compressed": paged([rows[:-1] for rows in kept[1]], 4), "ratio": ratio}
    mask = randn(len(q), max(map(len, far)))
    mask[mask < -0.3] = -1e20
    chosen = random_choices(positions, ratio, k)
    options |= {"mask": {"mask": mask}, "chosen": {"chosen": chosen}}.get(choice, {})
    behind = [max(first - window + 1, 0) for first, _ in chunks]
    pages = paged([rows[:-1] for rows in kept[0]], 16, behind)

    out = compressed_attention(q, ints(positions), pages, window, sinks, **options)

    expected = torch.zeros_like(out, dtype=torch.double)
    for t, (b, p) in enumerate(zip(sequences[:-2], positions, strict=False)):
        visible = 0 if choice == "none" else (p + 1) // ratio
        rows = torch.arange(visible, device=DEVICE) if choice != "chosen" else chosen[t]
        rows = rows[(rows >= 0) & (rows < visible)]
        near = recent[b][max(p - window + 1, 0) : p + 1]
        keys = torch.cat([near, far[b][rows]])
        bias = torch.cat([mask.new_zeros(len(near)), mask[t, rows] * (choice == "mask")])
        expected[t] = softmax_over(q[t], keys, keys, width**-0.5, bias, sinks)
    assert_near(out, expected, dtype)
    assert not out[-2:].any()


@pytest.mark.parametrize("choice", ["none", "all", "mask", "chosen"])
def test_attention_for_a_prompt_a_chunk_and_a_token(choice):
    check_attention(torch.float32, 3, 24, 5, 2, [(0, 4), (37, 3), (150, 1)], choice)


@pytest.mark.parametrize("rotated_dim", [None, 64])
def test_a_lone_token_shares_out_its_rows(rotated_dim):
    check_attention(HALF, 16, 512, 128, 4, [(300, 1)], "chosen", rotated_dim)


def test_attention_reads_packed_rows_of_awkward_widths():
    check_attention(torch.float32, 18, 90, 20, 3, [(60, 1)], "all", rotated_dim=12)


@on_gpu
@pytest.mark.parametrize(
    ("choice", "ratio", "rotated_dim"), [("chosen", 4, None), ("chosen", 4, 64), ("all", 128, None)]
)
def test_attention_at_real_sizes(choice, ratio, rotated_dim):
    for chunks in ([(70000, 1)], [(9000, 20), (0, 9)], [(0, 150), (4000, 40), (129, 1)]):
        check_attention(HALF, 64, 512, 128, ratio, chunks, choice, rotated_dim, k=512)


def test_a_ring_and_plain_rows_hold_the_same_window():
    rows, far, q, sinks = randn(50, 16), randn(9, 16), randn(4, 2, 16), randn(2)
    ring = poisoned(13, 16, dtype=torch.float32)
    ring[(7 + torch.arange(10)) % 13] = rows[40:]
    options = {"compressed": far, "ratio": 4}  # 11 rows would be visible, but there are only 9
    for recent, oldest in ((Ring(ring, start=7, count=10, end=50), 40), (rows, 0)):
        out = compressed_attention(q, ints(range(46, 50)), recent, 8, sinks, **options)
        for t in range(4):
            keys = torch.cat([rows[max(39 + t, oldest) : 47 + t], far])
            assert_near(out[t], softmax_over(q[t], keys, keys, 0.25, 0.0, sinks), torch.float32)
    alone = compressed_attention(q, ints(range(4)), rows, 8, sinks)
    no_rows = compressed_attention(q, ints(range(4)), rows, 8, sinks, compressed=far[:0], ratio=1)
    torch.testing.assert_close(alone, no_rows)


@pytest.mark.parametrize("window", [0, 2**40])
def test_an_unlimited_window_sees_every_recent_row(window):
    rows, q, sinks = randn(50, 16), randn(3, 2, 16), randn(2)
    out = compressed_attention(q, ints([0, 20, 49]), rows, window, sinks)
    for token, length in enumerate([1, 21, 50]):
        expected = softmax_over(q[token], rows[:length], rows[:length], 0.25, 0.0, sinks)
        assert_near(out[token], expected, torch.float32)


@pytest.mark.parametrize(
    ("name", "positions", "columns"),
    [("mask", [41, 49], 10), ("positions", [41, 50], 12), ("positions", [41, 39], 12)],
)
def test_missing_rows_and_mask_columns_are_not_passed_over(name, positions, columns):
    recent, q, sinks = Ring(randn(10, 16), 0, 10, 50), randn(2, 2, 16), randn(2)
    options = {"compressed": randn(12, 16), "ratio": 4, "mask": randn(2, columns)}
    if DEVICE == "cpu" and not INTERPRETED:
        with pytest.raises(ValueError, match=f"^{name} must "):
            compressed_attention(q, ints(positions), recent, 8, sinks, **options)
    else:
        out = compressed_attention(q, ints(positions), recent, 8, sinks, **options)
        assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "k", "chunks"),
    [(5, 40, [(0, 1), (99, 1)]), pytest.param(128, 2048, [(5000, 70), (0, 9)], marks=on_gpu)],
)
def test_sparse_latent_attention(fp8, heads, k, chunks):
    random.seed(0)
    sequences, positions = places(chunks)
    rows = [randn(first + n, 576, dtype=FP8 if fp8 else HALF) for first, n in chunks]
    q, chosen = randn(len(positions), heads, 576, dtype=HALF), random_choices(positions, 1, k)
    chosen[0] = -1

    out = sparse_latent_attention(
        q, ints(positions), paged(rows, 16), chosen,
        value_dim=512, scale=0.1, sequences=ints(sequences),
    )  # fmt: skip

    expected = torch.zeros_like(out, dtype=torch.double)
    for t, (b, p) in enumerate(zip(sequences[:-2], positions, strict=False)):
        keys = rows[b].double()[chosen[t][(chosen[t] >= 0) & (chosen[t] <= p)]]
        expected[t] = softmax_over(q[t], keys, keys[:, :512], 0.1)
    assert_near(out, expected, HALF)


@pytest.mark.parametrize(("width", "rotated_dim"), [(512, 64), (90, 12), (32, 0)])
def test_rows_are_rounded_exactly_and_only_once(width, rotated_dim):
    rows = randn(6, width) * 10 ** randn(6, 1, scale=2.0)
    rows[0], rows[1] = 0, (rows[1] * 40 / rows[1].std()).round().clamp(-448, 448)  # with ties
    rows[1, 0], rows[2, 0] = 448, rows[2].abs().max().log2().ceil().exp2() * 1.7500001
    stored = unpack_rows(packed(rows, rotated_dim), width, rotated_dim, torch.float32)
    assert torch.equal(stored.double(), rounded_to_fp8(rows, rotated_dim))
    again = unpack_rows(packed(stored, rotated_dim), width, rotated_dim, torch.float32)
    assert torch.equal(again, stored)


def test_only_a_groups_last_token_stores():
    pool, x = poisoned(3, 2, 2, 5, dtype=HALF)[:, 0], randn(5, 7, dtype=HALF)[:, :5]
    store_rows(x, pool, ints([22, 23, -1, 3, 8]), ratio=4)
    assert torch.equal(pool[2, 1], x[1]) and torch.equal(pool[0, 0], x[3])
    assert pool.isnan().all(2).sum() == 4


@pytest.mark.parametrize(("width", "dtype"), [(64, torch.float32), (128, HALF)])
def test_indexer_rounding(width, dtype):
    x = (randn(37, width) * 4).round().to(dtype)  # whole numbers sum exactly, and make ties
    x[0] = 0
    signs = [[(-1) ** (i & j).bit_count() for j in range(width)] for i in range(width)]
    turned = x.double() @ torch.tensor(signs, device=DEVICE).double() / math.sqrt(width)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE).double()
    expected = nearest(turned.view(37, -1, 32), values, 6 * 2.0**-126).flatten(1)
    assert torch.equal(round_for_indexer(x).double(), expected)


def compressed_rows(projected, bias, norm, turns):
    (ratio, _), width = bias.shape, len(norm.weight)
    candidates, gates = projected.double().chunk(2, 1)
    gates = gates + bias[torch.arange(len(gates)) % ratio]
    out = candidates.new_zeros(len(projected), width)
    for first in range(0, len(projected) - ratio + 1, ratio):
        parts = [(slice(first, first + ratio), slice(-width, None))]
        if candidates.size(1) > width and first:
            parts.append((slice(first - ratio, first), slice(width)))
        a, z = (torch.cat([each[part] for part in parts]) for each in (candidates, gates))
        row = reference_norm((z.softmax(0) * a).sum(0), norm)
        torch.view_as_complex(row.view(-1, 2))[-turns.size(1) :] *= (1j * turns[first]).exp()
        out[first + ratio - 1] = row
    return out


@pytest.mark.parametrize(
    ("ratio", "groups", "width", "dtype"),
    [
        (4, 2, 24, torch.float32),
        (20, 1, 16, HALF),
        pytest.param(4, 2, 512, HALF, marks=on_gpu),
        pytest.param(128, 1, 512, HALF, marks=on_gpu),
    ],
)
def test_compressor_in_chunks_that_end_anywhere(ratio, groups, width, dtype):
    steps = [(1, 0, ratio + 1), (1, ratio, 1), (2 * ratio + 1, 1, 0), (1, ratio - 1, ratio - 2)]
    lengths = [sum(each) for each in zip(*steps, strict=True)]
    inputs = [randn(length, 2 * groups * width, scale=3.0) for length in lengths]
    bias, norm = randn(ratio, groups * width), Norm(randn(width, dtype=dtype), 1e-3)
    turns = randn(max(lengths), 4, scale=3.0)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    expected = [compressed_rows(each, bias, norm, turns.double()) for each in inputs]
    pool = poisoned(16, 2, groups, 2, width, dtype=torch.float32)[:, 0]
    done, slots = [0, 0, 0], [-1, -1, -1]
    for step, counts in enumerate(steps):
        spans = [slice(first, first + n) for first, n in zip(done, counts, strict=True)]
        x, wanted = (
            torch.cat([*map(torch.Tensor.__getitem__, each, spans), each[0][:1] * 0])
            for each in (inputs, expected)
        )
        positions = ints([*(p for span in spans for p in range(span.start, span.stop)), ratio - 1])
        # The last sequence leaves each state behind, as one does that is saved for a prefix hit.
        targets, saved = [0, 1, 2 + step], pool[slots[2]].clone()
        pending = Pending(pool, ints([0, *accumulate(counts)]), ints(slots), ints(targets))

        assert_near(compress(x, bias, norm, angles, positions, pending), wanted, dtype)

        torch.testing.assert_close(pool[slots[2]], saved, atol=0, rtol=0, equal_nan=True)
        slots = [new if n else old for n, old, new in zip(counts, slots, targets, strict=True)]
        done = [span.stop for span in spans]


@pytest.mark.parametrize(("ratio", "groups"), [(4, 2), (5, 1)])
def test_the_compressor_takes_back_drafts(ratio, groups):
    kept = randn(20, 2 * groups * 16, scale=3.0)
    bias, norm, turns = randn(ratio, groups * 16), Norm(randn(16), 1e-3), randn(24, 4)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    expected = compressed_rows(kept, bias, norm, turns.double()[:20])
    pool, done, accepted = poisoned(1, 4 * groups, 2, 16, dtype=torch.float32), 0, 0
    for count, right in [(0, 0), (3, 3), (3, 0), (2, 1), (3, 2), (0, 0), (1, 1), (3, 1), (3, 3)]:
        good = slice(done, done + 1 + right)
        x = torch.cat([kept[good], randn(count - right, kept.size(1), scale=3.0)])
        drafts = Drafts(ints([count]), ints([accepted]), 3)
        pending = Pending(pool, ints([0, len(x)]), ints([0 if done else -1]), ints([0]), drafts)
        rows = compress(x, bias, norm, angles, ints(range(done, done + len(x))), pending)
        assert_near(rows[: 1 + right], expected[good], torch.float32)
        done, accepted = good.stop, right


@pytest.mark.parametrize(
    ("heads", "width", "k", "ratio", "chunks"),
    [
        (2, 8, 5, 2, [(0, 1), (9, 12), (90, 2)]),
        (3, 20, 16, 1, [(300, 1)]),
        pytest.param(64, 128, 512, 4, [(131000, 2), (2047, 9)], marks=on_gpu),
        pytest.param(64, 128, 2048, 1, [(20000, 300), (2000, 99)], marks=on_gpu),
    ],
)
def test_indexer_breaks_ties_to_the_lower_row(heads, width, k, ratio, chunks):
    sequences, positions = places(chunks)
    # Small whole numbers make every score exact, and many equal.
    keys = [randn((first + n) // ratio, width, dtype=HALF).round() for first, n in chunks]
    q, weights = randn(len(positions), heads, width, dtype=HALF).round(), randn(len(positions), 70)
    weights = weights.round()[:, :heads]
    weights[1] = 0

    chosen = choose_rows(
        q, weights, paged(keys, 16), ints(positions), k, ratio=ratio, sequences=ints(sequences)
    )

    for t, (b, p) in enumerate(zip(sequences, positions, strict=True)):
        visible = keys[b][: (p + 1) // ratio * (b >= 0)].double()
        scores = (visible @ q[t].double().T).relu() @ weights[t].double()
        best = sorted((-scores).argsort(stable=True)[:k].tolist())
        assert chosen[t].tolist() == best + [-1] * (k - len(best))


def test_indexer_tells_neighbouring_scores_apart():
    scores = (1 + torch.randperm(200, device=DEVICE) * 2.0**-23)[:, None]
    q = torch.ones(2, 1, 1, device=DEVICE)
    chosen = choose_rows(q, q[:, 0] * ints([[1], [-1]]), scores, ints([199, 500]), 7)
    for row, sign in zip(chosen, (1, -1), strict=True):
        assert row.tolist() == sorted((sign * scores[:, 0]).topk(7).indices.tolist())


def q8_0_values(encoded, inputs):
    blocks = encoded.cpu().numpy().view([("scale", "<f2"), ("codes", "i1", 32)])
    values = blocks["scale"][..., None].astype(float) * blocks["codes"]
    return torch.tensor(values, device=DEVICE).flatten(1)[:, :inputs]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("num_tokens", "rank", "inputs"),
    [(1, 5, 2100), (3, 35, 70), (70, 16, 40), pytest.param(1, 1024, 4096, marks=on_gpu)],
)
def test_grouped_projection(quantized, num_tokens, rank, inputs):
    x = randn(num_tokens, 2, inputs + 8, dtype=HALF)[..., :inputs]
    weights = randn(2 * rank, inputs, dtype=HALF, scale=0.1), randn(9, 2 * rank, dtype=HALF)
    weights[0][0, :32] = 0
    down, up = values = [each.double() for each in weights]
    if quantized:
        weights = [quantize_q8_0(each) for each in weights]
        down, up = (q8_0_values(w, v.size(1)) for w, v in zip(weights, values, strict=True))
        assert (down - values[0]).abs().max() < 0.6 * values[0].abs().max() / 127
    low = torch.einsum("tgi,gri->tgr", x.double(), down.view(2, rank, inputs)).flatten(1)
    assert_near(grouped_linear(x, weights[0]), low, HALF)
    out = grouped_projection(x, *weights, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_near(out, low @ up.T, HALF)


@pytest.mark.parametrize(
    ("num_tokens", "n", "width", "dtype"),
    [(2, 3, 200, torch.float32), (1, 4, 1100, HALF), pytest.param(70, 4, 4096, HALF, marks=on_gpu)],
)
@pytest.mark.parametrize("eps", [1e-2, 0.0])
def test_hyper_connections(num_tokens, n, width, dtype, eps):
    streams, output = (
        randn(num_tokens, n, width, dtype=dtype),
        randn(num_tokens, width, dtype=dtype),
    )
    projection = randn(n * (n + 2), n * width, scale=(n * width) ** -0.5)
    base, scales = randn(n * (n + 2)), randn(3) + 2
    connection = HyperConnection(projection, base, scales, 0.1, eps, 5)
    exact = streams.double()
    normed = reference_norm(exact.flatten(1), Norm(torch.tensor(1.0), 0.1))
    spread_scales = scales.repeat_interleave(ints([n, n, n * n]))
    pre, post, matrix = (normed @ projection.double().T * spread_scales + base).split(
        [n, n, n * n], 1
    )
    matrix = matrix.view(-1, n, n).softmax(2) + eps
    for axis in [1] + [2, 1] * 4:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    gathered = torch.einsum("ts,tsc->tc", pre.sigmoid() + eps, exact)
    mixed = torch.einsum("tso,tsc->toc", matrix, exact)

    x, mixing = gather_streams(streams, connection)
    assert_near(x, gathered, dtype)
    expected = mixed + 2 * post.sigmoid()[..., None] * output[:, None]
    assert_near(spread_streams(streams, output, mixing), expected, dtype)
    last = HyperConnection(projection[:n], base[:n], scales[:1], 0.1, eps, 0)
    assert_near(gather_streams(streams, last)[0], gathered, dtype)


def test_refusals_name_the_cause():
    q, at, rows, sinks = randn(2, 2, 16), ints([0, 1]), randn(4, 16), randn(2)
    far = {"compressed": rows, "ratio": 2}
    for words, changes in {
        "ratio of at least 1": {"compressed": rows},
        "not both": far | {"mask": randn(2, 4), "chosen": ints([[0], [0]])},
        "at least one row": far | {"chosen": ints([[], []])},
        "there are none": {"mask": randn(2, 4)},
        "sinks must be Tensor, not None": {"sinks": None},
        "window must be": {"window": -1},
        "cannot hold 0 rows": {"recent": Ring(rows, 0, 0, 9)},
        "cannot hold 5 rows": {"recent": Ring(rows, 0, 5, 9)},
        "from slot 4": {"recent": Ring(rows, 4, 2, 9)},
        "compressed must have dtype": far | {"compressed": rows.half()},
        "rotated_dim must be": {"recent": rows.byte(), "rotated_dim": 18},
    }.items():
        with pytest.raises(ValueError, match=words):
            compressed_attention(q, at, **{"recent": rows, "window": 2, "sinks": sinks} | changes)
    pending = Pending(randn(1, 1, 2, 8), ints([0, 2]), ints([-1]), ints([0]))
    for words, call in {
        "norm.weight must be contiguous": lambda: compress(
            rows[:2], randn(2, 8), Norm(rows[0, ::2], 1e-6), rows[:, :2].clone(), at, pending
        ),
        "k must be": lambda: choose_rows(q, q[..., 0].clone(), rows, at, 0),
        "32, 64 or 128": lambda: round_for_indexer(rows),
        r"weight must have shape \[any, 34\]": lambda: grouped_linear(q, rows.byte()),
        "must divide among": lambda: grouped_linear(q, rows[:3]),
        "value_dim": lambda: sparse_latent_attention(
            q, at, rows, at[:, None], value_dim=17, scale=1
        ),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.compiles
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_real_sizes_fit_in_shared_memory(gpu, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def pages(width, dtype=torch.bfloat16):
        return PagedRows(empty(9, 32, width, dtype=dtype), empty(4, 64, dtype=torch.int32))

    at, chosen = empty(300, dtype=torch.int32), empty(300, 512, dtype=torch.int32)
    rows, sinks = pages(592, torch.uint8), empty(64, dtype=torch.float32)
    compressed_attention(
        empty(300, 64, 512), at, rows, 128, sinks,
        compressed=rows, ratio=4, chosen=chosen, rotated_dim=64,
    )  # fmt: skip
    sparse_latent_attention(empty(300, 128, 576), at, pages(576), chosen, value_dim=512, scale=1.0)
    choose_rows(empty(300, 64, 128), empty(300, 64), pages(128), at, 512)
    assert len(compiled) == 3
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10
