"""AWQ: 4-bit codes [in, out], packed along the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, IntegerScheme, Layout, Part, refuse
from octavo.loading.schemes.rules import Rule, all_but
from octavo_kernels import Format, Quantized

# In these, AWQ also divides the MLP's activations by scales that no weight takes up.
_SCALED_ACTIVATIONS = ("bloom", "gpt_neox")


@dataclass(frozen=True)
class Awq(IntegerScheme):
    is_oriented: ClassVar = True

    def checked(self, method: str) -> Awq:
        if self.bits != 4:
            refuse(f"{method} in {self.bits} bits")
        return super().checked(method)

    def layout(self, codes: Entry) -> Layout | None:
        if codes.dtype != "I32" or not codes.key.endswith(".qweight"):
            return None
        module, (*outer, width, words) = codes.key.removesuffix(".qweight"), codes.shape
        groups = *outer, self.num_groups(width)
        parts = {
            "scales": Part([f"{module}.scales"], base.FLOAT_TYPES, [(*groups, 8 * words)]),
            "zeros": Part([f"{module}.qzeros"], ["I32"], [(*groups, words)], self.symmetric),
        }
        return Layout(f"{module}.weight", (*outer, 8 * words, width), parts)

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        codes = base.paired(self._by_output(tensors["codes"].to(device))).contiguous()
        zeros = self._by_output(tensors["zeros"].to(device)) if "zeros" in tensors else None
        return self.assemble(codes, tensors["scales"].to(device).mT, zeros, format)

    def _by_output(self, words: Tensor) -> Tensor:
        """From its low end, a word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
        return self.fields(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT


class _Stated(Struct):
    bits: int = 4
    w_bit: int | None = None
    group_size: int = 128
    q_group_size: int | None = None
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    stated = base.parse("awq", config, _Stated)
    if (version := (stated.version or stated.format or "gemm").lower()) != "gemm":
        refuse(f"awq in the {version} layout")
    if stated.backend == "llm-awq":
        refuse("awq in llm-awq's layout")
    if (model_type := model.get("model_type")) in _SCALED_ACTIVATIONS:
        refuse(f"awq with {model_type}'s scaled activations")
    bits, group_size = stated.w_bit or stated.bits, stated.q_group_size or stated.group_size
    scheme = Awq(bits, group_size, not stated.zero_point).checked("awq")
    return all_but(stated.modules_to_not_convert, scheme)
