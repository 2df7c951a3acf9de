"""Packed attention and its gradients, against float64 autograd over one dense mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiling import GPUS, SHARED_KIB, compile_for
from kernel_checks import DEVICE, DTYPES, HALF, INTERPRETED, assert_near, randn
from octavo_kernels import Offsets, varlen_attention

KERNELS_RUN = INTERPRETED or DEVICE == "cuda"
# Each pair is a sequence's queries and keys. The interpreter can afford few tiles.
UNEVEN = [(0, 9), (40, 70), (3, 0), (20, 6)]
UNEVEN += [] if INTERPRETED else [(5, 5), (0, 0), (1, 40), (150, 20), (300, 513)]
UNEVEN += [(700, 700), (256, 256)] if DEVICE == "cuda" else []


def visibility(lengths, causal=False, align="end", window=0):
    blocks = []
    for num_queries, num_keys in lengths:
        positions = torch.arange(num_queries) + (num_keys - num_queries) * (align == "end")
        behind = positions[:, None] - torch.arange(num_keys)
        blocks.append(((behind >= 0) | (not causal)) & ((behind < window) | (not window)))
    return torch.block_diag(*blocks).to(DEVICE)


def reference(q, k, v, sinks=None, *, visible, scale=None, soft_cap=0.0):
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->qhk", q, k) * (scale or q.size(2) ** -0.5)
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    weights = logits.exp() * visible[:, None]
    total = weights.sum(2) + (0 if sinks is None else sinks.exp())
    nonzero = total.where(total > 0, 1)
    out = torch.einsum("qhk,khd->qhd", weights, v) / nonzero[..., None]
    return out, nonzero.log().where(total > 0, -torch.inf)


def among_nan(tokens, heads, width, dtype):
    room = torch.full((tokens + 1, heads + 1, width + 16), torch.nan, dtype=dtype, device=DEVICE)
    return room[:tokens, :heads, :width].copy_(randn(tokens, heads, width))


def assert_close(actual, expected, dtype):
    """Also where the exact answer is nothing but zeros, as the gradient of a lone key's logit."""
    if expected.numel() and expected.abs().max() > 1e-9:
        assert_near(actual, expected, dtype)
    else:
        assert actual.shape == expected.shape
        assert (actual.abs() <= 100 * torch.finfo(dtype).eps).all()


def check(dtype, lengths, heads, widths, *, sinks=False, use_lse=False, **options):
    torch.manual_seed(0)
    q_offsets, k_offsets = (Offsets.from_lengths(x, DEVICE) for x in zip(*lengths, strict=True))
    inputs = [
        among_nan(q_offsets.num_tokens, heads[0], widths[0], dtype),
        among_nan(k_offsets.num_tokens, heads[1], widths[0], dtype),
        among_nan(k_offsets.num_tokens, heads[1], widths[1], dtype),
    ]
    if sinks:
        inputs.append(1 + randn(heads[0]))
        inputs[3][1:2] = -torch.inf
    exact = [x.double().requires_grad_() for x in inputs]
    q, k, v, *sinks = (x.requires_grad_() for x in inputs)

    out, lse = varlen_attention(
        q, k, v, q_offsets, k_offsets, sinks=sinks[0] if sinks else None, **options
    )

    masking = {name: options.pop(name) for name in {"causal", "align", "window"} & set(options)}
    exact_out, exact_lse = reference(*exact, visible=visibility(lengths, **masking), **options)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_close(out, exact_out, dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-3
    torch.testing.assert_close(lse.double(), exact_lse, atol=tolerance, rtol=1e-5)
    upstream = [randn(*out.shape, dtype=dtype), randn(*lse.shape)][: 1 + use_lse]
    actual = torch.autograd.grad([out, lse][: 1 + use_lse], inputs, upstream)
    expected = torch.autograd.grad([exact_out, exact_lse][: 1 + use_lse], exact, upstream)
    for gradient, exact_gradient in zip(actual[:3], expected[:3], strict=True):
        assert_close(gradient, exact_gradient, dtype)
    if sinks:  # a sum of terms that mostly cancel
        slack = 1e-4 if dtype == torch.float32 else 10 * torch.finfo(dtype).eps
        torch.testing.assert_close(actual[3].double(), expected[3], atol=slack, rtol=slack)


@pytest.mark.parametrize("dtype", DTYPES)
def test_causal_in_each_type(dtype):
    check(dtype, UNEVEN, (2, 1), (64, 64), causal=True)


@pytest.mark.parametrize(
    ("heads", "widths", "options"),
    [
        ((2, 2), (128, 128), {}),
        ((4, 2), (128, 128), {"causal": True, "align": "start", "scale": 0.2}),
        ((3, 1), (24, 40), {"causal": True, "window": 37, "sinks": True, "use_lse": True}),
        ((1, 1), (192, 128), {"causal": True, "align": "start", "window": 150, "use_lse": True}),
        ((2, 1), (256, 256), {"soft_cap": 2.0, "sinks": True}),
    ],
    ids=str,
)
def test_features(heads, widths, options):
    check(HALF, UNEVEN, heads, widths, **options)


@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 3)], [(3, 0)]], ids=str)
def test_no_queries_or_no_keys(lengths):
    check(HALF, lengths, (2, 1), (64, 64), causal=True)


@settings(max_examples=5 if KERNELS_RUN else 60)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=3),
    align=st.sampled_from(["end", "start"]),
    window=st.sampled_from([None, 0, 2, 16, 33]),
    soft_cap=st.sampled_from([0.0, 1.5]),
    sinks=st.booleans(),
)
def test_any_lengths(lengths, align, window, soft_cap, sinks):
    check(
        torch.float32, lengths, (2, 1), (8, 5), causal=window is not None, window=window or 0,
        align=align, soft_cap=soft_cap, sinks=sinks, use_lse=True,
    )  # fmt: skip


def test_a_sequence_of_nan_spoils_no_other():
    offsets = Offsets([0, 7, 12, 20], DEVICE)
    qkv = randn(3, 20, 2, 16)
    qkv[:, 7:12] = torch.nan
    out, _ = varlen_attention(*qkv.requires_grad_(), offsets, causal=True)
    out.backward(out.detach())
    for x in (out, *qkv.grad):
        assert x[:7].isfinite().all() and x[7:12].isnan().all() and x[12:].isfinite().all()


@pytest.mark.gpu
def test_never_waits_and_repeats_its_bits():
    qkv = randn(3, 3000, 8, 128, dtype=HALF).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        offsets = Offsets([0, 2000, 3000], DEVICE)
        outs = [varlen_attention(*qkv, offsets, causal=True)[0] for _ in range(2)]
        gradients = [torch.autograd.grad(out, qkv, out.detach())[0] for out in outs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(*outs) and torch.equal(*gradients)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "dtype", "width"),
    [
        (GPUS[0], torch.float16, 64),
        (GPUS[1], torch.bfloat16, 256),
        (GPUS[1], torch.float32, 256),
        (GPUS[2], torch.bfloat16, 128),
    ],
)
def test_compiles_within_shared_memory(gpu, dtype, width, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)
    qkv = randn(3, 4, 2, width, dtype=dtype).requires_grad_()
    options = {"causal": True, "window": 100, "soft_cap": 5.0, "sinks": randn(2)}
    out, lse = varlen_attention(*qkv, Offsets([0, 4]), **options)
    (out.sum() + lse.sum()).backward()
    assert len(compiled) == 3
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10


@pytest.mark.parametrize(
    "offsets", [[], [1, 2], [0, 3, 2], [0, 1.5], [[0, 1]], [0, 2**31], torch.tensor([0, -1])]
)
def test_refuses_offsets(offsets):
    with pytest.raises(ValueError, match=r"^offsets\S* must "):
        Offsets(offsets)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", {"q": randn(4, 3, 16)}),
        ("k", {"k": randn(4, 2, 8)}),
        ("v", {"v": randn(4, 2, 16, dtype=torch.float16)}),
        ("v", {"v": randn(4, 2, 257)}),
        ("q_offsets", {"q_offsets": Offsets([0, 3], DEVICE)}),
        ("k_offsets", {"k_offsets": Offsets([0, 1, 4], DEVICE)}),
        ("align", {"align": "middle"}),
        ("window", {"window": 2}),
        ("scale", {"scale": float("nan")}),
        ("soft_cap", {"soft_cap": -1.0}),
        ("sinks", {"sinks": randn(3)}),
    ],
)
def test_refuses(name, change):
    arguments = dict.fromkeys("qkv", randn(4, 2, 16)) | {"q_offsets": Offsets([0, 4], DEVICE)}
    with pytest.raises(ValueError, match=f"^{name} "):
        varlen_attention(**arguments | change)
