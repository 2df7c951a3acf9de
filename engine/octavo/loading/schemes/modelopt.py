"""NVIDIA's ModelOpt: FP8 and NVFP4, for the whole model or module by module."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from msgspec import Struct

from octavo.loading.schemes.base import Scheme, parse, refuse
from octavo.loading.schemes.fp4 import Nvfp4
from octavo.loading.schemes.fp8 import Fp8
from octavo.loading.schemes.rules import Modules, Rule, all_but
from octavo_kernels import FP8_BLOCK

_NVFP4 = Nvfp4("_scale_2", divides=False)
_ALGORITHMS: dict[str, Scheme] = {
    "FP8": Fp8(None, fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(None, fp8_inputs=True),
    "FP8_PB_WO": Fp8((FP8_BLOCK, FP8_BLOCK), fp8_inputs=False),
    "MXFP8": Fp8((1, 32), fp8_inputs=False),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class _Layer(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _Stated(_Layer):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, _Layer] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    stated = parse("modelopt", config.get("quantization", config), _Stated)
    ignored = stated.exclude_modules or stated.ignore or ()
    if (stated.quant_algo or "").upper() != "MIXED_PRECISION":
        return all_but(ignored, _scheme(stated))
    if not stated.quantized_layers:
        refuse("modelopt MIXED_PRECISION without quantized_layers")
    modules = defaultdict(list)
    for name, layer in stated.quantized_layers.items():
        modules[_scheme(layer)].append(name)
    return [Rule(Modules(names), scheme) for scheme, names in modules.items()]


def _scheme(layer: _Layer) -> Scheme | None:
    if layer.quant_algo is None:  # only the cache is quantized
        return None
    if (scheme := _ALGORITHMS.get(layer.quant_algo.upper())) is None:
        refuse(f"modelopt {layer.quant_algo}")
    if scheme is _NVFP4 and layer.group_size not in (None, scheme.format.group_size):
        refuse(f"modelopt NVFP4 in groups of {layer.group_size}")
    return scheme
