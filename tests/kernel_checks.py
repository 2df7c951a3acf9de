"""Shared by the kernel tests, which run the twins on a CPU and the kernels on a GPU."""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
HALF = DTYPES[-1]

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected, dtype):
    """Both the overall error and the worst one are small beside the float64 `expected`."""
    assert actual.shape == expected.shape
    error, size = actual.double() - expected, expected.square().mean().sqrt()
    assert error.square().mean().sqrt() <= _TOLERANCES[dtype] * size
    assert (error.abs() <= 6 * _TOLERANCES[dtype] * (size + expected.abs())).all()


def reference_norm(x, norm):
    x = x.double()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight.double()
    return x if norm.bias is None else x + norm.bias.double()
