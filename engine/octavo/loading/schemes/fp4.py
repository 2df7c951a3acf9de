"""MXFP4 and NVFP4, which several methods store alike but for the names, and the method `mxfp4`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, Layout, Part, Scheme
from octavo.loading.schemes.rules import EXPERTS, Modules, Rule
from octavo_kernels import Format, Quantized


@dataclass(frozen=True)
class Mxfp4(Scheme):
    @property
    def format(self) -> Format:
        return Format.MXFP4

    def layout(self, codes: Entry) -> Layout | None:
        if codes.dtype not in ("U8", "I8") or codes.key.endswith(("scale", "scales", "scale_inv")):
            return None
        if codes.key.endswith("_blocks") and len(codes.shape) > 2:
            # gpt-oss has a dimension for the bytes that share a scale.
            name, outer = codes.key.removesuffix("_blocks"), codes.shape[:-2]
            width, keys = 2 * math.prod(codes.shape[-2:]), [f"{name}_scales"]
        else:
            name, outer = codes.key.removesuffix("_packed"), codes.shape[:-1]
            width = 2 * codes.shape[-1]
            keys = [f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale"]
        grid = *outer, self.format.num_groups(width)
        scales = Part(keys, base.EXPONENT_TYPES + base.FLOAT_TYPES, [grid])
        return Layout(name, (*outer, width), {"scales": scales})

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        scales = tensors["scales"]
        if scales.element_size() > 1:
            bits = scales.float().view(torch.int32)
            if (bits & ~(0xFF << 23)).any():
                raise ValueError("is declared MXFP4, but has scales that are no powers of two")
            scales = (bits >> 23).to(torch.uint8)
        codes = tensors["codes"].view(torch.uint8).view(*scales.shape[:-1], -1)
        return Quantized(codes, scales.view(torch.uint8), format)


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """Each tensor's own scale becomes its rows', so fused projections need not agree on one."""

    global_suffix: str
    divides: bool  # by the global scale

    @property
    def format(self) -> Format:
        return Format.NVFP4

    def layout(self, codes: Entry) -> Layout | None:
        if codes.dtype != "U8":
            return None
        name, (*outer, rows, num_bytes) = codes.key.removesuffix("_packed"), codes.shape
        grid = *outer, rows, self.format.num_groups(2 * num_bytes)
        whole = base.one_for_each_matrix(outer)
        parts = {
            "scales": Part([f"{name}_scale"], ["F8_E4M3"], [grid]),
            "global_scale": Part([name + self.global_suffix], base.FLOAT_TYPES, whole),
        }
        return Layout(name, (*outer, rows, 2 * num_bytes), parts)

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        codes, factors = tensors["codes"], tensors["global_scale"].float()
        factors = factors.reciprocal() if self.divides else factors
        if not factors.isfinite().all():
            raise ValueError("has a global scale that makes its weights infinite or NaN")
        factors = factors.view(-1, *[1] * (codes.ndim - 1)).expand(*codes.shape[:-1], 1)
        return Quantized(codes, tensors["scales"], format, row_scales=factors)


class _Stated(Struct):
    modules_to_not_convert: list[str] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    ignored = base.parse("mxfp4", config, _Stated).modules_to_not_convert
    return [Rule(Modules(ignored or ()), None), Rule(EXPERTS, Mxfp4())]
