"""Quantizes checkpoints as their publishers do, apart from the engine's own code.

Each `publish_` function gives what is stored for a tensor, and the values that this stands for.
"""

import json
import re
import shutil
from dataclasses import replace
from importlib import import_module

import torch
from safetensors.torch import load_file, save_file

from octavo.loading.quantization import read_quantization
from octavo.startup import build as startup

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def hold_as_codes(monkeypatch, rounds_inputs=False):
    """Quantized weights stay codes on a CPU, as they do on a GPU."""
    monkeypatch.setattr(
        startup,
        "read_quantization",
        lambda *args: replace(read_quantization(*args), compressed=True),
    )
    if not rounds_inputs:
        module = import_module("octavo_kernels.dense.linear")
        monkeypatch.setattr(module, "wants_fp8_inputs", lambda weight: False)


def published_copy(plain, stated, publish_tensor, file_name="config.json"):
    """The folder beside `plain` that holds it quantized, as `stated` in this file."""
    published = shutil.copytree(plain, plain.with_name("published"))
    if file_name == "config.json":
        stated = json.loads((plain / file_name).read_text()) | {"quantization_config": stated}
    (published / file_name).write_text(json.dumps(stated))
    publish(plain, published, publish_tensor)
    return published


def publish(plain, published, publish_tensor, **extra):
    """Afterwards `plain` holds the same values as `published`, in floats."""
    values, stored = load_file(plain / "model.safetensors"), extra
    for name, tensor in values.items():
        tensors, values[name] = publish_tensor(name, tensor)
        stored |= tensors
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, published / "model.safetensors")


def in_fp8_blocks(weight):
    """Codes, a power of two for each block, and the values that they stand for."""
    scales = 2.0 ** torch.randint(-10, -7, [-(-size // 128) for size in weight.shape])
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    spread = spread[: weight.size(0), : weight.size(1)]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, scales, codes.float() * spread


def in_fp4(weight):
    codes = torch.randint(16, weight.shape)
    scales = 2.0 ** torch.randint(-6, -4, (len(weight), weight.size(1) // 32))
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
    return pairs, scales, FP4_VALUES[codes] * scales.repeat_interleave(32, 1)


def publish_v3(name, tensor):
    if not re.search(r"(_proj|_mqa|\.wk|\.wq_b)\.weight$", name) or "weights_proj" in name:
        return {name: tensor}, tensor
    codes, scales, values = in_fp8_blocks(tensor)
    return {name: codes, f"{name}_scale_inv": scales}, values


def publish_v4(name, tensor):
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
    if not re.search(r"(attn\.wkv|\.w[qo]_[ab]|\.w[123])\.weight$", name):
        return {name: tensor}, tensor
    codes, scales, values = (in_fp4 if ".experts." in name else in_fp8_blocks)(tensor)
    return {name: codes, name[: -len("weight")] + "scale": scales.to(torch.float8_e8m0fnu)}, values


def publish_scaled(name, tensor, by_channel):
    if not name.endswith("_proj.weight"):
        return {name: tensor}, tensor
    scales = (tensor.abs().amax(1, True) if by_channel else tensor.abs().max()) / 448
    codes = (tensor / scales).to(FP8)
    return {name: codes, f"{name}_scale": scales}, codes.float() * scales


def publish_gpt_oss(name, tensor):
    if not re.search(r"experts\.\w+_proj$", name):
        return {name: tensor}, tensor
    pairs, scales, values = in_fp4(tensor.mT.flatten(0, 1))
    shape = len(tensor), tensor.size(2), -1
    stored = {
        f"{name}_blocks": pairs.view(torch.uint8).view(*shape, 16),
        f"{name}_scales": (scales.log2() + 127).byte().view(shape),
    }
    return stored, values.view(shape).mT.contiguous()
