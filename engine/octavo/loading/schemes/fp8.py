"""FP8 weights, with a scale for each tensor, channel or block, and the method `fp8`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, Layout, Part, Scheme, refuse
from octavo.loading.schemes.fp4 import Mxfp4
from octavo.loading.schemes.rules import EXPERTS, NONE, Rule, all_but
from octavo_kernels import FP8_BLOCK, Format, Quantized


@dataclass(frozen=True)
class Fp8(Scheme):
    block: tuple[int, int] | None  # the rows and columns of a scale. None: a tensor's or a row's
    fp8_inputs: bool

    def checked(self, method: str) -> Fp8:
        if self.block and self.block[0] < 1:
            refuse(f"{method} in blocks of {list(self.block)}")
        if self.block:
            base.check_group_size(method, self.block[1])
        return self

    @cached_property
    def format(self) -> Format:
        size = self.block[1] if self.block else 0
        return Format("fp8", size, fp8_inputs=self.fp8_inputs and size in (0, FP8_BLOCK))

    def layout(self, codes: Entry) -> Layout | None:
        if codes.dtype != "F8_E4M3":
            return None
        key, (*outer, rows, width) = codes.key, codes.shape
        if self.block:
            down, across = -(-rows // self.block[0]), -(-width // self.block[1])
            shapes = [(*outer, down, across), (*outer, down, 1, across, 1)]
        else:
            shapes = [(*outer, rows, 1), (*outer, rows), *base.one_for_each_matrix(outer)]
        keys = f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('weight')}scale"
        scales = Part(keys, base.FLOAT_TYPES + base.EXPONENT_TYPES, shapes)
        return Layout(key, codes.shape, {"scales": scales})

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        codes, scales = tensors["codes"], base.as_floats(tensors["scales"])
        *outer, rows, width = codes.shape
        if self.block:
            scales = scales.view(*outer, -1, format.num_groups(width))
            scales = scales.repeat_interleave(min(self.block[0], rows), -2)[..., :rows, :]
        else:
            scales = scales.view(*outer, -1, 1) if scales.numel() > 1 else scales.view(1)
        return Quantized(codes, scales.expand(*outer, rows, -1), format)


class _Stated(Struct):
    fmt: str = "e4m3"
    activation_scheme: str | None = None
    weight_block_size: tuple[int, int] | None = None
    expert_dtype: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    stated = base.parse("fp8", config, _Stated)
    if stated.fmt != "e4m3":
        refuse(f"fp8 of type {stated.fmt}")
    fp8_inputs = stated.activation_scheme in ("dynamic", "static")
    scheme = Fp8(stated.weight_block_size, fp8_inputs).checked("fp8")
    *spared, rest = all_but(stated.modules_to_not_convert or stated.ignored_layers, scheme)
    usual = "fp4" if model.get("model_type") == "deepseek_v4" else "fp8"
    in_fp4 = (stated.expert_dtype or model.get("expert_dtype") or usual) == "fp4"
    # A checkpoint may have blocks only where they divide a weight, or not state their size.
    other = Fp8(None if scheme.block else (FP8_BLOCK, FP8_BLOCK), fp8_inputs)
    return [*spared, Rule(EXPERTS, Mxfp4() if in_fp4 else scheme), rest, Rule(NONE, other)]
