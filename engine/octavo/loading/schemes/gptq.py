"""GPTQ: 4-bit or 8-bit codes [in, out], packed along the inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, IntegerScheme, Layout, Part, refuse
from octavo.loading.schemes.rules import ALL, HEADS, NONE, ROUTERS, Modules, Rule
from octavo_kernels import Format, Quantized


@dataclass(frozen=True)
class Gptq(IntegerScheme):
    is_oriented: ClassVar = True

    lowers_zeros: bool  # version 1 stores each zero point less one
    activation_order: bool = False

    @property
    def is_scattered(self) -> bool:
        return self.activation_order and self.group_size > 0

    def layout(self, codes: Entry) -> Layout | None:
        if codes.dtype != "I32" or not codes.key.endswith(".qweight"):
            return None
        module, (*outer, words, rows) = codes.key.removesuffix(".qweight"), codes.shape
        width, zero_words = words * self.codes_per_word, -(-rows // self.codes_per_word)
        groups = *outer, self.num_groups(width)
        parts = {
            "scales": Part([f"{module}.scales"], base.FLOAT_TYPES, [(*groups, rows)]),
            "zeros": Part([f"{module}.qzeros"], ["I32"], [(*groups, zero_words)], self.symmetric),
            "input_groups": Part(
                [f"{module}.g_idx"], ["I32", "I64"], [(width,)], not self.is_scattered
            ),
        }
        return Layout(f"{module}.weight", (*outer, rows, width), parts)

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        codes = tensors["codes"].to(device).mT.contiguous().view(torch.uint8)
        zeros = None
        if (words := tensors.get("zeros")) is not None:
            ones = 0x11111111 if self.bits == 4 else 0x01010101
            # The ones were taken from whole words, so a zero point of 0 borrowed from the next.
            zeros = self.fields(words + ones * self.lowers_zeros)[..., : codes.size(-2)].mT
        return self.assemble(codes, tensors["scales"].to(device).mT, zeros, format)


class _Settings(Struct):
    """Those that `dynamic` can override."""

    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False


class _Stated(Struct):
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    pack_dtype: str | None = None
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    stated = base.parse("gptq", config, _Stated)
    layout = "marlin" if stated.is_marlin_format else stated.checkpoint_format or stated.format
    if layout not in (None, "gptq", "gptq_v2"):
        refuse(f"gptq in the {layout} layout")
    if stated.pack_dtype not in (None, "int32"):
        refuse(f"gptq packed in {stated.pack_dtype}")

    def scheme_with(overrides: dict[str, Any]) -> Gptq:
        fields = config | overrides
        for feature in ("adapter", "rotation"):
            if fields.get(feature):
                refuse(f"gptq's {feature}")
        each = base.parse("gptq", fields, _Settings)
        # Static groups are chosen before the inputs are sorted, so they stay runs of neighbours.
        scattered = each.desc_act and not each.static_groups
        return Gptq(each.bits, each.group_size, each.sym, layout != "gptq_v2", scattered).checked(
            "gptq"
        )

    rules = [Rule(NONE if stated.lm_head else HEADS, None)]
    for pattern, overrides in (stated.dynamic or {}).items():
        modules = Modules([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"])
        if pattern.startswith("-:") or overrides is False:
            rules.append(Rule(modules, None))
        else:
            rules.append(
                Rule(modules, scheme_with(overrides if isinstance(overrides, dict) else {}))
            )
    scheme = scheme_with({})
    listed = stated.modules_in_block_to_quantize or ()
    names = [name for each in listed for name in ([each] if isinstance(each, str) else each)]
    targets = Modules(names) if names else ALL
    return [*rules, Rule(HEADS, scheme), Rule(ROUTERS, None), Rule(targets, scheme)]
