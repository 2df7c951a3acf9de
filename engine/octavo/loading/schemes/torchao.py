"""torchao in safetensors: `a.weight` is stored as `a._weight_qdata`, with its scales beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct, field
from torch import Tensor

from octavo.loading.schemes import base
from octavo.loading.schemes.base import Entry, Layout, Part, Scheme, refuse
from octavo.loading.schemes.compressed_tensors import Integers
from octavo.loading.schemes.fp8 import Fp8
from octavo.loading.schemes.rules import Modules, Rule, all_but
from octavo_kernels import Format, Quantized

_METHOD = "torchao"
_CODES = re.compile(r"(.+)\._(\w+)_qdata")
_FP8_INPUTS = "Float8DynamicActivationFloat8WeightConfig"
_FP8 = ("Float8WeightOnlyConfig", _FP8_INPUTS)
_INTEGERS = (
    "Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig",
    "IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig",
)  # fmt: skip
_BITS = {f"int{bits}": 4 if bits <= 4 else 8 for bits in range(1, 9)}


@dataclass(frozen=True)
class _Fp8(Fp8):
    def layout(self, codes: Entry) -> Layout | None:
        return _renamed(super().layout(codes), codes, {"scales": "scale"})


@dataclass(frozen=True)
class _Integers(Integers):
    """Codes and zero points are signed bytes, however few their bits."""

    def layout(self, codes: Entry) -> Layout | None:
        layout = _renamed(super().layout(codes), codes, {"scales": "scale", "zeros": "zero_point"})
        if layout is None or self.group_size > 0:
            return layout
        one = [(1,) * len(codes.shape)]  # for the whole tensor
        parts = {role: p._replace(shapes=[*p.shapes, *one]) for role, p in layout.parts.items()}
        return layout._replace(parts=parts)

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        if self.bits == 4 and (self._unsigned(tensors["codes"]) > 15).any():
            raise ValueError("has codes of more than 4 bits")
        if (zeros := tensors.get("zeros")) is not None:
            tensors = {**tensors, "zeros": zeros.expand(*tensors["codes"].shape[:-1], -1)}
        return super().repack(tensors, format, device)


def _renamed(layout: Layout | None, codes: Entry, endings: Mapping[str, str]) -> Layout | None:
    """`layout` under torchao's names, with only the parts that have `endings`."""
    if layout is None or not (match := _CODES.fullmatch(codes.key)):
        return None
    stem = codes.key.removesuffix("qdata")
    parts: dict[str, Part] = {
        role: layout.parts[role]._replace(keys=[stem + ending]) for role, ending in endings.items()
    }
    return Layout(f"{match[1]}.{match[2]}", layout.shape, parts)


class _Object(Struct):
    """How torchao writes an instance of a class, a member of an enum or a dtype."""

    type: str = field(name="_type")
    data: Any = field(name="_data")
    version: int = field(name="_version", default=1)


class _Settings(Struct):
    granularity: _Object | tuple[_Object, _Object] | None = None  # or the inputs' and the weights'
    weight_granularity: _Object | None = None
    group_size: int | None = None
    weight_dtype: _Object | None = None
    mapping_type: _Object | None = None
    weight_mapping_type: _Object | None = None
    packing_format: _Object | None = None
    intx_packing_format: _Object | None = None


class _Granularity(Struct):
    dim: int = -1
    axis: int = 0
    group_size: int = 0
    block_size: tuple[int, int] | None = None


class _ByModule(Struct):
    module_fqn_to_config: dict[str, _Object | None]


class _Default(Struct):
    default: _Object


class _Stated(Struct):
    quant_type: _Default | str
    modules_to_not_convert: list[str] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    """As in the library, a module's name wins over a pattern, and that over `_default`."""
    stated = base.parse(_METHOD, config, _Stated)
    if isinstance(stated.quant_type, str):
        refuse(f"{_METHOD} {stated.quant_type} (saved only as a pickle)")
    default, ignored = stated.quant_type.default, stated.modules_to_not_convert
    if default.type not in ("FqnToConfig", "ModuleFqnToConfig"):
        return all_but(ignored, _scheme(default))
    configs = base.parse(_METHOD, default.data, _ByModule).module_fqn_to_config
    schemes = {name: _scheme(each) if each else None for name, each in configs.items()}
    spared, *others = all_but(ignored, schemes.pop("_default", None))
    names = sorted(schemes, key=lambda name: name.startswith("re:"))
    return [spared, *(Rule(_modules(name), schemes[name]) for name in names), *others]


def _modules(name: str) -> Modules:
    is_pattern = name.startswith("re:")
    return Modules([f"re:(?:{name[3:]})$" if is_pattern else name.removesuffix(".weight")])


def _scheme(config: _Object) -> Scheme:
    method = f"{_METHOD} {config.type}"
    if config.type not in (*_FP8, *_INTEGERS):
        # Int4WeightOnlyConfig is among these: its zero points are floats, and no format's are.
        refuse(method)
    if config.version != 2:
        refuse(f"{method} of version {config.version}")
    settings = base.parse(method, config.data, _Settings)
    packing = settings.packing_format or settings.intx_packing_format
    if packing and str(packing.data).upper() not in ("PLAIN", "UNPACKED_TO_INT8"):
        refuse(f"{method} packed as {packing.data}")
    block = _block(method, settings)
    dtype = str(settings.weight_dtype.data) if settings.weight_dtype else None
    if config.type in _FP8 and dtype in (None, "float8_e4m3fn"):
        return _Fp8(block, fp8_inputs=config.type == _FP8_INPUTS).checked(method)
    if config.type in _FP8 or not (bits := _BITS.get(dtype or "int8")):
        refuse(f"{method} of type {dtype}")
    rows, group_size = block or (1, 0)
    if rows != 1:
        refuse(f"{method} in blocks of {[rows, group_size]}")
    mapping = settings.mapping_type or settings.weight_mapping_type
    return _Integers(bits, group_size, not mapping or mapping.data != "ASYMMETRIC").checked(method)


def _block(method: str, settings: _Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None for a whole row or tensor."""
    if settings.group_size:
        return 1, settings.group_size
    stated = settings.weight_granularity or settings.granularity
    if (granularity := stated[1] if isinstance(stated, tuple) else stated) is None:
        return None
    match granularity.type, base.parse(method, granularity.data, _Granularity):
        case "PerTensor" | "PerRow" | "PerAxis", _Granularity(dim=-1, axis=0):
            return None
        case "PerGroup", sizes:
            return 1, sizes.group_size
        case "PerBlock", _Granularity(block_size=tuple()) as sizes:
            return sizes.block_size
    refuse(f"{method} scaled {granularity.type} {granularity.data}")
