"""Activations and number formats from their definitions, in float64."""

import math

import torch

from kernel_checks import DEVICE, randn
from octavo_kernels import Format, Quantized, quickest_format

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


FORMATS = {
    "fp8-rows": Format.FP8_ROWS,
    "fp8-blocks": Format.FP8_BLOCKS,
    "mxfp4": Format.MXFP4,
    "nvfp4": Format.NVFP4,
    "int4": Format("int4", 128, "bfloat16"),
    "int4-zeros": Format("int4", 32, "float16", has_zeros=True),
    "int4-rows": Format("int4", has_zeros=True),
    "int8": Format("int8", 64, "float16", has_zeros=True),
    "int8-rows": Format("int8"),
}


def random_matrix(format, *shape, dtype):
    """Weights for `linear` that use every code, and their values."""
    *outer, width = shape
    if format is None:
        weight = randn(*shape, dtype=dtype, scale=width**-0.5)
        return weight, weight.double()
    size = format.group_size or width
    groups, num_codes = (*outer, -(-width // size)), 16 if format.element[-1] == "4" else 256

    def integers(low, high, shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)

    def for_each_weight(terms):
        return terms.double().repeat_interleave(size, -1)[..., :width]

    codes, zeros, row_scales = integers(0, num_codes, shape), None, None
    if format.element == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
        values, codes = code_values(codes, 4, 3), codes.view(torch.float8_e4m3fn)
    elif format.element == "fp4":
        values = code_values(codes, 2, 1)
    elif format.has_zeros:
        zeros = integers(0, num_codes, groups)
        values = codes - for_each_weight(zeros)
    else:
        values = codes.double() - num_codes // 2
    if num_codes == 16:
        codes = codes[..., ::2] | codes[..., 1::2] << 4

    usual = 1 / (100 if num_codes == 256 else 5) / width**0.5
    if format.scale_type == "e8m0":
        exponent = 127 + round(math.log2(usual))
        scales = integers(exponent - 1, exponent + 2, groups)
        values *= for_each_weight(2.0 ** (scales.double() - 127))
    elif format.scale_type == "e4m3":
        scales = integers(96, 127, groups)
        row_scales = (0.5 + torch.rand(*outer, 1, device=DEVICE)) * usual / 200
        values *= for_each_weight(code_values(scales, 4, 3)) * row_scales
        scales = scales.view(torch.float8_e4m3fn)
    else:
        scales = (0.5 + torch.rand(groups, device=DEVICE)) * usual
        if format.element != "fp8":  # AutoRound's scales have signs
            scales *= randn(*groups).sign()
        scales = scales.to(getattr(torch, format.scale_type))
        values *= for_each_weight(scales)
    return Quantized(codes, scales, format, zeros, row_scales), values


def in_quickest_order(matrix, dtype):
    if not isinstance(matrix, Quantized):
        return matrix
    device = matrix.codes.device
    format = quickest_format(matrix.format, matrix.shape, dtype, device)
    return Quantized.empty(format, matrix.shape, device).copy_(matrix)


def rounded_to_fp8(x):
    """Each row to the nearest E4M3 values, when its largest is 448."""
    scales = x.abs().amax(1, keepdim=True) / 448
    steps = 2.0 ** ((x / scales).abs().log2().floor().clamp(min=-6) - 3)
    return (x / scales / steps).round() * steps * scales
