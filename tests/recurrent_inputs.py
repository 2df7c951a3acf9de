"""Sizes and inputs for the tests of the short convolution and the gated delta rule."""

import pytest
import torch

from kernel_checks import DEVICE, randn
from octavo_kernels import DeltaGates, Norm

# Key heads, value heads, and the width of each.
SMALL, REAL = (1, 2, 16, 16), (16, 32, 128, 128)
PADDING = 3
# Heads of 64 and 128 have kernels of their own on Hopper.
each_kernel = pytest.mark.parametrize(
    "sizes",
    [SMALL, *(pytest.param(each, marks=pytest.mark.gpu) for each in (REAL, (1, 3, 64, 64)))],
)


def padded_tokens(lengths, width, dtype):
    """Rows that lie apart, like a part of a projection's output."""
    x = randn(sum(lengths) + PADDING, width + 16, dtype=dtype)[:, 16:]
    x[-PADDING:] = torch.nan
    return x


def delta_inputs(lengths, sizes, dtype):
    key_heads, value_heads, key_dim, value_dim = sizes
    qkv = padded_tokens(lengths, 2 * key_heads * key_dim + value_heads * value_dim, dtype)
    a, b = (padded_tokens(lengths, value_heads, dtype) for _ in "ab")
    # From heads that remember hundreds of tokens to heads that forget at once.
    a_log = torch.linspace(-5, 2, value_heads, device=DEVICE)
    # Both are bounded, as they multiply the rounding error of an output that may itself be small.
    gate = padded_tokens(lengths, value_heads * value_dim, dtype).tanh()
    norm = Norm(randn(value_dim, dtype=dtype).tanh(), 1e-3)
    return qkv, DeltaGates(a, b, a_log, randn(value_heads)), (norm, gate)
