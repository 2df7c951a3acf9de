"""Activations and number formats from their definitions, in float64."""

import math

import torch

from kernel_checks import DEVICE, randn
from octavo_kernels import Format, Quantized

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
    "swiglu_oai": lambda x: x / (1 + (-1.702 * x).exp()),
}


def reference_activation(x, activation, gated, limit=None):
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, 1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](gate) * (up + (activation == "swiglu_oai"))


def code_values(codes, exponent_bits, mantissa_bits):
    """The small floats that integer codes stand for. None is infinite."""
    every = torch.arange(2 << exponent_bits + mantissa_bits, device=codes.device)
    steps, exponents = 1 << mantissa_bits, every >> mantissa_bits & (1 << exponent_bits) - 1
    sizes = ((exponents > 0) + every % steps / steps) * 2.0 ** exponents.clamp(min=1).double()
    sizes /= 2 ** ((1 << exponent_bits - 1) - 1)
    return torch.where(every < len(every) // 2, sizes, -sizes)[codes.int()]


def random_matrix(format, *shape, dtype):
    """Weights for `linear` that use every code, and their values."""
    *outer, width = shape
    if format is None:
        weight = randn(*shape, dtype=dtype, scale=width**-0.5)
        return weight, weight.double()
    codes = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    if format is Format.MXFP4:
        codes, usual = codes & 15, 125 - round(math.log2(width) / 2)
        scales = torch.randint(usual - 1, usual + 2, (*outer, width // 32), device=DEVICE)
        values = code_values(codes, 2, 1) * (2.0 ** (scales - 127)).repeat_interleave(32, -1)
        return Quantized(codes[..., ::2] | codes[..., 1::2] << 4, scales.byte()), values
    codes[codes & 127 == 127] = 0  # NaN
    block = width if format is Format.FP8_ROWS else 128
    scales = (0.5 + torch.rand(*outer, -(-width // block), device=DEVICE)) / 100 / width**0.5
    values = code_values(codes, 4, 3) * scales.repeat_interleave(block, -1)[..., :width]
    return Quantized(codes.view(torch.float8_e4m3fn), scales), values
