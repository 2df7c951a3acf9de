"""The ops between a projection and attention, against float64 maths."""

import pytest
import torch

from kernel_checks import DEVICE, DTYPES, HALF, assert_near, ints, randn, reference_norm
from octavo_kernels import (
    Norm,
    rotate_and_quantize,
    rotate_and_store,
    rotate_and_store_latent,
    split_qkv,
)
from rope_reference import reference_rope

FP8 = torch.float8_e4m3fn
POSITIONS = [3, 0, 0, 99, 41]
SCALES = [0.004, 0.3]  # the first is small enough that some values are clamped


def nan_pool(num_pages, kv_heads, width, dtype):
    shape = (num_pages, kv_heads, 16, width * dtype.itemsize)
    return torch.full(shape, 255, dtype=torch.uint8, device=DEVICE).view(dtype).transpose(1, 2)


def random_angles(rotated):
    """A table, and the radians that it holds for POSITIONS."""
    turns = randn(100, rotated // 2, scale=3.0)
    return torch.cat([turns.cos(), turns.sin()], 1), turns[POSITIONS]


def assert_rounded_to_fp8(actual, expected, dtype):
    """Within half a step of FP8, and whatever was lost in `dtype` on the way there."""
    assert (actual.dtype, actual.shape) == (FP8, expected.shape)
    slack = 4 * torch.finfo(dtype).eps * expected.abs().amax(-1, keepdim=True)
    expected = expected.clamp(-448, 448)
    half_step = 2 ** (expected.abs().clamp(min=2**-6).log2().floor() - 4)
    assert ((actual.double() - expected).abs() <= half_step + slack).all()


def assert_stored(pool, slots, expected, dtype, scale):
    """`expected` is in its slots, and nothing else was written."""
    places, raw = slots[slots >= 0].long(), pool.view(torch.uint8)
    actual = raw[places // 16, places % 16].view(pool.dtype)
    if pool.dtype == FP8:
        assert_rounded_to_fp8(actual, expected[slots >= 0] / scale, dtype)
    else:
        assert_near(actual, expected[slots >= 0], dtype)
    raw[places // 16, places % 16] = 255
    assert raw.min() == 255


def check(dtype, sizes, *, extras=False, adjacent=False, fp8=False, num_pages=4, shared=False):
    heads, kv_heads, key_dim, value_dim, rotated = sizes
    pools = [
        nan_pool(num_pages, kv_heads, width, FP8 if fp8 else dtype) if kv_heads else None
        for width in (key_dim, value_dim)
    ]
    shapes = [(heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
    widths = [count * width for count, width in shapes[: 2 if shared else 3]]
    qkv, slots = randn(5, sum(widths), dtype=dtype), ints([num_pages * 16 - 1, 0, -1, 17, 18])
    (angles, turns), untouched = random_angles(rotated), qkv.clone()
    bias = randn(sum(widths), dtype=dtype) if extras else None
    gains = [randn(key_dim), randn(key_dim, dtype=dtype), randn(value_dim, dtype=dtype)]
    norms = [Norm(gain, 1e-2) if extras else None for gain in gains]

    actual_q = rotate_and_store(
        qkv, *pools, slots, ints(POSITIONS), angles if rotated else None,
        adjacent=adjacent, bias=bias, q_norm=norms[0], k_norm=norms[1], v_norm=norms[2],
        kv_scales=torch.tensor(SCALES, device=DEVICE), head_dim=key_dim, keys_are_values=shared,
    )  # fmt: skip

    parts = (qkv.double() + (bias if extras else 0)).split(widths, 1)
    parts = [*parts, parts[1]] if shared else parts
    parts = [part.view(5, *shape) for part, shape in zip(parts, shapes, strict=True)]
    q, k, v = (reference_norm(x, n) if n else x for x, n in zip(parts, norms, strict=True))
    if rotated:
        q, k = (reference_rope(x, turns, adjacent) for x in (q, k))
    assert torch.equal(qkv, untouched)
    assert actual_q.dtype == dtype and actual_q.is_contiguous()
    assert_near(actual_q, q, dtype)
    if kv_heads:
        for pool, expected, scale in zip(pools, (k, v), SCALES, strict=True):
            assert_stored(pool, slots, expected, dtype, scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("sizes", [(32, 8, 128, 128, 128), (9, 3, 80, 48, 20)])
def test_matches_reference(sizes, extras, dtype):
    check(dtype, sizes, extras=extras)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((10, 10, 96, 96, 96), {}),
        ((4, 2, 128, 128, 64), {"adjacent": True, "extras": True}),
        ((3, 1, 20, 20, 6), {"adjacent": True}),
        ((4, 4, 64, 64, 0), {"extras": True}),
        ((3, 1, 512, 512, 512), {"extras": True}),
        ((16, 2, 512, 512, 128), {"extras": True, "shared": True}),
        ((5, 0, 32, 32, 32), {"extras": True}),
        ((5, 0, 32, 32, 0), {}),
        ((4, 2, 128, 128, 128), {"fp8": True}),
        ((4, 2, 80, 48, 20), {"fp8": True, "adjacent": True, "extras": True}),
    ],
    ids=str,
)
def test_pairings_widths_and_pools(sizes, options):
    check(torch.float16 if options.get("fp8") else HALF, sizes, **options)


@pytest.mark.gpu
def test_stores_past_int32():
    check(torch.bfloat16, (32, 8, 128, 128, 128), num_pages=2**31 // (8 * 16 * 128) + 9)


@pytest.mark.parametrize(
    ("name", "width", "rotated"), [("qkv", 100, 16), ("angles", 96, 7), ("angles", 96, 18)]
)
def test_refuses_other_widths(name, width, rotated):
    pool = randn(1, 16, 2, 16)
    with pytest.raises(ValueError, match=f"^{name} "):
        rotate_and_store(randn(1, width), pool, pool, ints([0]), ints([0]), randn(4, rotated))


def latent_case(dtype, heads, width, rotated, adjacent):
    """Strided views as a model makes them, a table, and the float64 queries and rows."""
    q_latent = randn(heads, 5, width, dtype=dtype).transpose(0, 1)
    q_rope = randn(5, heads, 16 + rotated, dtype=dtype)[..., 16:]
    row = randn(5, width + rotated, dtype=dtype)
    angles, turns = random_angles(rotated)
    expected = [
        reference_rope(x, turns, adjacent, last=True)
        for x in (torch.cat([q_latent, q_rope], 2), row[:, None])
    ]
    return (q_latent, q_rope, *row.split([width, rotated], 1)), angles, *expected


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes", "adjacent"), [(HALF, (3, 512, 64), True), (torch.float32, (9, 24, 6), False)]
)
def test_latent_rows_are_stored(dtype, sizes, adjacent, fp8):
    parts, angles, q, rows = latent_case(dtype, *sizes, adjacent)
    pool, slots = nan_pool(4, 1, rows.size(2), FP8 if fp8 else dtype), ints([63, 0, -1, 17, 18])
    actual_q = rotate_and_store_latent(
        *parts, pool, slots, ints(POSITIONS), angles,
        adjacent=adjacent, kv_scales=torch.tensor(SCALES, device=DEVICE),
    )  # fmt: skip
    assert actual_q.dtype == dtype
    assert_near(actual_q, q, dtype)
    assert_stored(pool, slots, rows, torch.float32 if fp8 else dtype, SCALES[0])


@pytest.mark.parametrize(("sizes", "adjacent"), [((3, 512, 64), False), ((9, 24, 6), True)])
def test_latent_queries_and_rows_are_quantized(sizes, adjacent):
    parts, angles, q, rows = latent_case(HALF, *sizes, adjacent)
    actual_q, actual_rows = rotate_and_quantize(
        *parts, ints(POSITIONS), angles, adjacent=adjacent, mul_q=0.37, mul_kv=300
    )
    assert_rounded_to_fp8(actual_q, q * 0.37, torch.float32)
    assert_rounded_to_fp8(actual_rows, rows[:, 0] * 300, torch.float32)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize(
    ("dtype", "leading", "sizes", "biased"),
    [
        (HALF, (3, 7), (4, 2, 128), True),
        (torch.float32, (70,), (3, 3, 20), True),
        (torch.float16, (2, 1), (2, 1, 1), False),
        (HALF, (2, 0), (2, 1, 16), False),
    ],
)
def test_split_is_exact(dtype, leading, sizes, biased, head_major):
    heads, kv_heads, head_dim = sizes
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    room = randn(*leading[:-1], leading[-1] + 1, sum(widths) + 16, dtype=dtype)
    qkv, bias = room[..., 1:, 16:], randn(sum(widths), dtype=dtype) if biased else None
    outs = split_qkv(qkv, *sizes, bias=bias, head_major=head_major)
    for out, part in zip(outs, (qkv + bias if biased else qkv).split(widths, -1), strict=True):
        assert out.is_contiguous()
        assert torch.equal((out.transpose(-3, -2) if head_major else out).flatten(-2), part)


def test_split_refuses_another_width():
    with pytest.raises(ValueError, match=r"^qkv must have shape \[any, 64\]"):
        split_qkv(randn(3, 80), 2, 1, 16)
