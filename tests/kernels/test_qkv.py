"""The fused bias, split, norm, RoPE and store against complex float64 maths."""

import pytest
import torch

from kernel_checks import DEVICE, DTYPES, assert_near, ints, randn, reference_norm
from octavo_kernels import Norm, rotate_and_store


def check(dtype, heads, kv_heads, key_dim, value_dim, rotated, extras, num_pages=4):
    k_pool, v_pool = (
        torch.full(
            (num_pages, kv_heads, 16, width), torch.nan, dtype=dtype, device=DEVICE
        ).transpose(1, 2)
        for width in (key_dim, value_dim)
    )
    widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim]
    qkv = randn(5, sum(widths), dtype=dtype)
    slots, positions = ints([num_pages * 16 - 1, 0, -1, 17, 18]), ints([3, 0, 0, 99, 41])
    turns = randn(100, rotated // 2, scale=3.0)
    bias, q_norm, k_norm = None, None, None
    if extras:
        bias = randn(sum(widths), dtype=dtype)
        q_norm, k_norm = (Norm(randn(key_dim, dtype=dtype), 1e-2) for _ in "qk")
    angles, untouched = torch.cat([turns.cos(), turns.sin()], 1), qkv.clone()

    actual_q = rotate_and_store(
        qkv, k_pool, v_pool, slots, positions, angles, bias=bias, q_norm=q_norm, k_norm=k_norm
    )

    def rotate(x, norm):
        x = x.reshape(5, -1, key_dim)
        x = reference_norm(x, norm) if norm else x
        pairs = torch.complex(*x[..., :rotated].chunk(2, -1))
        pairs = pairs * torch.exp(1j * turns[positions].double())[:, None]
        return torch.cat([pairs.real, pairs.imag, x[..., rotated:]], -1)

    q, k, v = (qkv.double() + (bias if extras else 0)).split(widths, 1)
    assert torch.equal(qkv, untouched)
    assert_near(actual_q, rotate(q, q_norm), dtype)
    stored = slots[slots >= 0].long()
    for pool, expected in ((k_pool, rotate(k, k_norm)), (v_pool, v.reshape(5, kv_heads, -1))):
        assert_near(pool[stored // 16, stored % 16], expected[slots >= 0], dtype)
        pool[stored // 16, stored % 16] = torch.nan
        assert pool.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    "sizes", [(32, 8, 128, 128, 128), (9, 3, 80, 48, 20), (10, 10, 96, 96, 96)]
)
def test_matches_reference(sizes, extras, dtype):
    check(dtype, *sizes, extras)


@pytest.mark.gpu
def test_stores_past_int32():
    check(torch.bfloat16, 32, 8, 128, 128, 128, False, num_pages=2**31 // (8 * 16 * 128) + 9)


@pytest.mark.parametrize(
    ("name", "width", "rotated"), [("qkv", 100, 16), ("angles", 96, 7), ("angles", 96, 18)]
)
def test_refuses_other_widths(name, width, rotated):
    pool = randn(1, 16, 2, 16)
    with pytest.raises(ValueError, match=f"^{name} "):
        rotate_and_store(randn(1, width), pool, pool, ints([0]), ints([0]), randn(4, rotated))
