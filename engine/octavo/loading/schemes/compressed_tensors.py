"""compressed-tensors: groups of modules, each with integer, FP8 or FP4 weights [out, in]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, IntegerScheme, Layout, Part, Scheme, refuse
from octavo.loading.schemes.fp4 import Mxfp4, Nvfp4
from octavo.loading.schemes.fp8 import Fp8
from octavo.loading.schemes.rules import ALL, HEADS, ROUTERS, Modules, Rule
from octavo_kernels import Format, Quantized

_METHOD = "compressed-tensors"
_LAYOUTS = (
    None, "mixed-precision", "pack-quantized", "int-quantized", "float-quantized",
    "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip


@dataclass(frozen=True)
class Integers(IntegerScheme):
    """Codes and zero points are each either unsigned fields of words, or signed bytes."""

    activation_order: bool = False

    @property
    def is_scattered(self) -> bool:
        return self.activation_order and self.group_size > 0

    def layout(self, codes: Entry) -> Layout | None:
        name, (*outer, rows, width) = codes.key.removesuffix("_packed"), codes.shape
        if codes.dtype == "I32" and name != codes.key:
            width *= self.codes_per_word
        elif codes.dtype != "I8" or name.endswith("_zero_point"):
            return None
        groups = self.num_groups(width)
        grids = [(*outer, rows, groups), *([(), (1,)] if self.group_size <= 0 else [])]
        in_words = *outer, -(-rows // self.codes_per_word), groups
        parts = {
            "scales": Part([f"{name}_scale"], base.FLOAT_TYPES, grids),
            "zeros": Part(
                [f"{name}_zero_point"], ["I32", "I8"], [in_words, *grids], self.symmetric
            ),
            "input_groups": Part(
                [f"{name}_g_idx"], ["I32", "I64"], [(width,)], not self.is_scattered
            ),
            "shape": Part([f"{name}_shape"], ["I32", "I64"], [(2,), (3,)], optional=True),
        }
        return Layout(name, (*outer, rows, width), parts)

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        codes, zeros = tensors["codes"], tensors.get("zeros")
        if codes.dtype == torch.int8:
            codes = self._unsigned(codes.to(device))
            codes = base.paired(codes) if self.bits == 4 else codes
        if zeros is not None:
            rows, is_packed = codes.size(-2), zeros.dtype == torch.int32
            expected = -(-rows // self.codes_per_word) if is_packed else rows
            if (zeros.size(-2) != expected) if zeros.ndim > 1 else is_packed:
                raise ValueError(f"has zero points of {zeros.dtype} {list(zeros.shape)}")
            # Words are packed along the outputs.
            zeros = self.fields(zeros.mT)[..., :rows].mT if is_packed else self._unsigned(zeros)
        return self.assemble(codes.view(torch.uint8), tensors["scales"], zeros, format)

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << self.bits - 1)


class _Arguments(Struct):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    targets: list[str] | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Stated(Struct):
    format: str | None = None
    ignore: list[str] | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    """As in the library, `ignore` wins, and then come names, patterns and classes."""
    stated = base.parse(_METHOD, config, _Stated)
    if stated.transform_config:
        refuse(f"{_METHOD} with transforms")
    if (sparsity := (stated.sparsity_config or {}).get("format", "dense")) != "dense":
        refuse(f"{_METHOD} {sparsity}")
    by_name, by_pattern, by_class = [], [], []
    for group in (stated.config_groups or {}).values():
        if group.weights is None:  # only activations or the cache
            continue
        if (layout := group.format or stated.format) not in _LAYOUTS:
            refuse(f"{_METHOD} in the {layout} layout")
        scheme = _scheme(group.weights, group.input_activations)
        targets = group.targets or ["Linear"]
        by_name.append(Rule(Modules(t for t in targets if not t.startswith("re:")), scheme))
        by_pattern.append(Rule(Modules(t for t in targets if t.startswith("re:")), scheme))
        if "Linear" in targets:
            by_class.append(Rule(ALL, scheme))
    ignored = Rule(Modules(stated.ignore or ()), None)
    return [ignored, *by_name, *by_pattern, Rule(HEADS, None), Rule(ROUTERS, None), *by_class]


def _scheme(weights: _Arguments, inputs: _Arguments | None) -> Scheme:
    size = weights.group_size or -1
    strategy = weights.strategy or ("group" if size > 0 else "channel")
    fp8_inputs = inputs is not None and (inputs.type, inputs.num_bits) == ("float", 8)
    match weights.type, weights.num_bits, strategy:
        case "int", bits, "tensor" | "channel" | "group":
            scattered = weights.actorder in (True, "group", "dynamic")
            size = size if strategy == "group" else -1
            return Integers(bits, size, weights.symmetric, scattered).checked(f"{_METHOD} integers")
        case _ if not weights.symmetric:
            refuse(f"{_METHOD} asymmetric {weights.type}{weights.num_bits} by {strategy}")
        case "float", 8, "tensor" | "channel":
            return Fp8(None, fp8_inputs)
        case "float", 8, "block" | "group":
            return Fp8(weights.block_structure or (1, size), fp8_inputs).checked(f"{_METHOD} FP8")
        case "float", 4, "tensor_group" if size == 16:
            return Nvfp4("_global_scale", divides=True)
        case "float", 4, "group" if size == 32:
            return Mxfp4()
    by = f"{strategy} of {size}" if size > 0 else strategy
    refuse(f"{_METHOD} {weights.type}{weights.num_bits} by {by}")
