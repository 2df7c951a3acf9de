"""The quantization that `config.json` or `--quantization` asks for. Other schemes are refused."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import msgspec
import torch
from msgspec import Struct

from octavo.errors import StartupError
from octavo_kernels import Format
from octavo_kernels.dense.formats import FP8_BLOCK

# Heads and routers: published checkpoints leave them unquantized, often without saying so.
_SENSITIVE = re.compile(r"(^|\.)(lm_head|head|embed_out|gate|router|shared_expert_gate)(\.|$)")
_BLOCK = [FP8_BLOCK, FP8_BLOCK]


@dataclass(frozen=True)
class Quantization:
    name: str
    compressed: bool  # otherwise the weights are held as floats, which a CPU is quicker with
    dense: Format | None
    experts: Format | None
    ignored: tuple[str, ...] = ()  # regular expressions for modules
    at_load: bool = False  # the checkpoint itself is not quantized

    def format_of(self, module: str) -> Format | None:
        """What the configuration implies. Where there is a checkpoint, its tensors decide."""
        if _SENSITIVE.search(module) or any(re.match(each, module) for each in self.ignored):
            return None
        return self.experts if ".experts." in f"{module}." else self.dense


class _Scheme(Struct):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    symmetric: bool = True
    block_structure: list[int] | None = None
    group_size: int | None = None


class _Group(Struct):
    weights: _Scheme | None = None
    input_activations: _Scheme | None = None


class _Stated(Struct):
    """`quantization_config`, for any of the methods."""

    quant_method: str = "an unnamed method"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None
    weight_block_size: list[int] | None = None
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_quantization(
    fields: dict[str, Any], asked: str | None, device: torch.device
) -> Quantization | None:
    """From the whole of `config.json`, and the value of `--quantization`."""
    fields = {**(fields.get("text_config") or {}), **fields}
    compressed = device.type != "cpu"
    if not (config := fields.get("quantization_config") or fields.get("compression_config")):
        if asked not in (None, "fp8"):
            raise StartupError(
                f"--quantization {asked} cannot be applied at load: pass fp8, or leave it out."
            )
        rows = replace(Format.FP8_ROWS, fp8_inputs=True)
        return Quantization(asked, compressed, rows, rows, at_load=True) if asked else None
    try:
        stated = msgspec.convert(config, _Stated)
    except msgspec.ValidationError as error:
        method = config.get("quant_method") if isinstance(config, dict) else config
        _refuse(f"{method} in a form that cannot be read ({error})")
    dense, experts = _formats(stated)
    if "fp4" in (fields.get("expert_dtype"), stated.expert_dtype):  # DeepSeek-V4
        experts = Format.MXFP4
    name = "mxfp4" if stated.quant_method == "mxfp4" else "fp8"
    if asked not in (None, name, stated.quant_method):
        raise StartupError(
            f"--quantization {asked} does not fit a checkpoint that is quantized with "
            f"{stated.quant_method}: leave the flag out."
        )
    ignored = stated.modules_to_not_convert or stated.ignored_layers or stated.ignore or []
    return Quantization(name, compressed, dense, experts, tuple(map(_module_pattern, ignored)))


def _formats(stated: _Stated) -> tuple[Format | None, Format | None]:
    """Those of the dense projections and of the experts."""
    match stated.quant_method:
        case "mxfp4":
            return None, Format.MXFP4
        case "fp8" if stated.fmt != "e4m3":
            _refuse(f"fp8 of type {stated.fmt}")
        case "fp8":
            format = _fp8_format(stated.weight_block_size, fp8_inputs=True)
        case "compressed-tensors":
            return (compressed := _compressed_tensors_format(stated)), compressed
        case method:
            _refuse(method)
    return format, format


def _compressed_tensors_format(stated: _Stated) -> Format | None:
    if stated.transform_config:
        _refuse("compressed-tensors with transforms")
    if (sparsity := (stated.sparsity_config or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors {sparsity}")
    format = None
    for group in (stated.config_groups or {}).values():
        if (scheme := group.weights) is None:  # only activations or the cache
            continue
        kind = f"{scheme.type}{scheme.num_bits}"
        if kind == "int4" and scheme.strategy == "group" and scheme.group_size:
            format = Format("int4", scheme.group_size, "bfloat16", has_zeros=not scheme.symmetric)
            continue
        scaled = scheme.symmetric and scheme.strategy in (None, "tensor", "channel", "block")
        if kind != "float8" or not scaled:
            _refuse(f"compressed-tensors {stated.format} ({kind} by {scheme.strategy})")
        format = _fp8_format(scheme.block_structure, group.input_activations is not None)
    return format


def _fp8_format(block: list[int] | None, fp8_inputs: bool) -> Format:
    if block not in (None, _BLOCK):
        _refuse(f"fp8 in blocks of {block}")
    return Format("fp8", FP8_BLOCK if block else 0, fp8_inputs=fp8_inputs)


def _module_pattern(entry: str) -> str:
    """An entry is a regular expression after `re:`, or else part of a name, with `*` for any."""
    if not entry.startswith("re:"):
        entry = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", entry)
        return r"(.*\.)?" + ".*".join(map(re.escape, entry.split("*"))) + r"(\.|$)"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error as error:
        raise StartupError(f"config.json ignores {entry!r} ({error}): mend it.") from None


def _refuse(scheme: str) -> NoReturn:
    raise StartupError(
        f"The checkpoint is quantized with {scheme}, which Octavo does not support: "
        "choose an FP8, MXFP4 or unquantized checkpoint."
    )
