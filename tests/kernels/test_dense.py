"""Norms, activations and projections against float64 maths."""

import math

import pytest
import torch

from kernel_checks import DTYPES, HALF, assert_near, randn, reference_norm
from octavo_kernels import Norm, activate, linear, normalize, overlapped_launches

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
}
FUSIONS = {
    "plain": {},
    "qkv": {"norm": "rms", "bias": True},
    "output": {"residual": True},
    "gated": {"norm": "rms", "activation": "silu", "gated": True},
    "biased-gated": {"bias": True, "activation": "gelu_tanh", "gated": True, "residual": True},
    "layer-norm": {"norm": "layer", "bias": True, "activation": "gelu"},
    "logits": {"norm": "rms", "out_dtype": torch.float32},
}


def make_norm(kind, width, dtype):
    bias = randn(width, dtype=dtype) if kind == "layer" else None
    return Norm(randn(width, dtype=dtype), 1e-2, bias, centered=kind == "layer")


def reference_activation(x, activation, gated):
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * up


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [13, 4096])
def test_normalize(width, kind, dtype):
    x, norm = (randn(7, width + 3, dtype=dtype) + 1)[:, :width], make_norm(kind, width, dtype)
    assert_near(normalize(x, norm), reference_norm(x, norm), dtype)

    residual = randn(7, width, dtype=dtype)
    total = x.double() + residual
    assert_near(normalize(x, norm, residual), reference_norm(total, norm), dtype)
    assert_near(residual, total, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activate(activation, gated, dtype):
    x = randn(3, 2600, dtype=dtype, scale=3.0)
    expected = reference_activation(x.double(), activation, gated)
    assert_near(activate(x, activation, gated=gated), expected, dtype)


def check_linear(
    rows, out_width, in_width, dtype, norm=None, bias=False, residual=False, **options
):
    x = randn(rows, in_width, dtype=dtype)
    weight = randn(out_width, in_width, dtype=dtype, scale=in_width**-0.5)
    norm = norm and make_norm(norm, in_width, dtype)
    bias = randn(out_width, dtype=dtype) if bias else None
    expected = (reference_norm(x, norm) if norm else x.double()) @ weight.double().T
    expected += 0 if bias is None else bias
    expected = reference_activation(expected, options.get("activation"), options.get("gated"))
    residual = randn(*expected.shape, dtype=dtype) if residual else None
    expected += 0 if residual is None else residual
    if x.is_cuda:
        torch.cuda.synchronize()
    with overlapped_launches():
        actual = linear(x, weight, bias, norm=norm, residual=residual, **options)
    assert actual.dtype == options.get("out_dtype", dtype)
    assert residual is None or actual is residual
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("rows", [1, 7, 30, 33, 300])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_linear(fusion, rows, dtype):
    widths = (150, 320) if FUSIONS[fusion].get("residual") else (330, 192)
    check_linear(rows, *widths, dtype, **FUSIONS[fusion])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 32, 64, 128])
@pytest.mark.parametrize(
    ("fusion", "out_width", "in_width"),
    [
        ("qkv", 6144, 4096),
        ("gated", 28672, 4096),
        ("output", 4096, 14336),
        ("logits", 151936, 1024),
    ],
)
def test_linear_at_real_widths(fusion, out_width, in_width, rows):
    check_linear(rows, out_width, in_width, torch.bfloat16, **FUSIONS[fusion])


def test_no_rows():
    norm = make_norm("rms", 8, torch.float32)
    assert linear(randn(0, 8), randn(6, 8), norm=norm, activation="silu", gated=True).shape == (
        0,
        3,
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("weight", lambda: linear(randn(2, 8), randn(4, 9))),
        ("weight", lambda: linear(randn(2, 8), randn(5, 8), activation="silu", gated=True)),
        ("bias", lambda: linear(randn(2, 8), randn(4, 8), randn(5))),
        ("residual", lambda: linear(randn(2, 8), randn(4, 8), residual=randn(2, 8))),
        ("out_dtype", lambda: linear(randn(2, 8), randn(4, 8), out_dtype=torch.float16)),
        ("norm.weight", lambda: normalize(randn(2, 8), Norm(randn(9), 1e-5))),
        ("activation", lambda: activate(randn(2, 8), "swoosh")),
        ("x", lambda: activate(randn(2, 8).double(), "silu")),
    ],
)
def test_refusals(name, call):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()
