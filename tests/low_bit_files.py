"""Writers of low-bit checkpoints, for `quantized_files.publish`.

compressed-tensors writes its own. The others' libraries are too heavy to install, so their layouts
are written out here, field by field. `published` holds a few files that they did write.
"""

import re
import zlib

import torch
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from quantized_files import FP4_VALUES, FP8

PROJECTIONS = r".*(_proj|_proj_qkv|_proj_z|\.w[123])$"
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def by_module(writers):
    """Each matrix goes to the writer of the first pattern that matches its module, if any."""

    def publish_tensor(name, tensor):
        module = name.removesuffix(".weight")
        write = next((each for key, each in writers.items() if re.match(key, module)), None)
        if write is None or tensor.ndim != 2:
            return {name: tensor}, tensor
        stored, values = write(module, tensor)
        stored = {f"{module}.{key}": each.contiguous() for key, each in stored.items()}
        return stored, values.contiguous()

    return publish_tensor


def in_integers(weight, bits, groups, symmetric):
    """Unsigned codes, each group's zero point and scale, and the values that they stand for."""
    members, top = [weight[:, groups == each] for each in groups.unique()], 2**bits - 1
    low = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], 1).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top).long()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def words(fields, bits, order=None):
    """The last dimension's fields, from each word's low end."""
    fields = fields.unflatten(-1, (-1, 32 // bits))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def awq(group_size=32):
    def write(module, weight):
        groups = torch.arange(weight.size(1)) // group_size
        codes, zeros, scales, values = in_integers(weight, 4, groups, False)
        stored = {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER)}
        return stored | {"scales": scales.T}, values

    return write


def gptq(bits=4, group_size=32, symmetric=True, version=1, shuffle=None, **extra):
    """`shuffle` gives a module the seed of its activation order."""

    def write(module, weight):
        width = weight.size(1)
        groups = torch.arange(width) // (width if group_size == -1 else group_size)
        if shuffle:
            generator = torch.Generator().manual_seed(zlib.crc32(shuffle(module).encode()))
            groups = groups[torch.randperm(width, generator=generator)]
        codes, zeros, scales, values = in_integers(weight, bits, groups, symmetric)
        lowered = words(zeros.T, bits) - words(torch.full_like(zeros.T, version == 1), bits)
        stored = {"qweight": words(codes, bits).T, "qzeros": lowered, "scales": scales.T}
        stored |= {key: make(weight) for key, make in extra.items()}
        return stored | {"g_idx": groups.int()}, values

    return write


def modelopt_fp8(module, weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return stored, codes.float() * scale


def modelopt_nvfp4(module, weight):
    runs, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (runs.abs().amax(2) / (6 * whole)).to(FP8)
    factors = scales.float()[..., None] * whole
    codes = ((runs / factors)[..., None] - FP4_VALUES).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).byte()
    stored = {"weight": pairs, "weight_scale": scales, "weight_scale_2": whole}
    return stored | {"input_scale": torch.tensor(0.1)}, (FP4_VALUES[codes] * factors).flatten(1)


def group_of(preset, targets=("Linear",), **weights):
    """One of compressed-tensors' `config_groups`."""
    group = preset_name_to_scheme(preset, list(targets)).model_dump(mode="json")
    group["weights"] |= weights
    return group


def compressed_tensors(group):
    @torch.no_grad()
    def write(module, weight):
        layer = torch.nn.Linear(weight.size(1), len(weight), bias=False)
        layer.weight.copy_(weight)
        scheme = QuantizationScheme(**group | {"targets": ["Linear"]})
        config = QuantizationConfig(config_groups={"all": scheme})
        apply_quantization_config(torch.nn.Sequential(layer), config)
        _calibrate(layer, scheme.weights)
        compress_module(layer)
        stored = {key: each.clone() for key, each in layer.state_dict().items()}
        if "weight_global_scale" in stored:  # the library would round NVFP4's values to bfloat16
            return stored, _nvfp4_values(layer)
        decompress_module(layer)
        return stored, layer.weight.float()

    return write


def _calibrate(layer, arguments):
    weight, whole = layer.weight, None
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
    for name, values in (("weight_scale", scales), ("weight_zero_point", zeros)):
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.copy_(values.view(parameter.shape))


def _nvfp4_values(layer):
    factors = (layer.weight_scale.float() / layer.weight_global_scale).repeat_interleave(16, 1)
    decompress_module(layer)
    codes = ((layer.weight / factors)[..., None] - FP4_VALUES).abs().argmin(-1)
    exact = FP4_VALUES[codes] * factors
    torch.testing.assert_close(exact, layer.weight.float(), rtol=0.02, atol=0)
    return exact
