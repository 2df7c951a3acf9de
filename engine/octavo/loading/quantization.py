"""The quantization that a checkpoint declares, or that `--quantization` asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.schemes import (
    auto_round,
    awq,
    compressed_tensors,
    fp4,
    fp8,
    gptq,
    modelopt,
    torchao,
)
from octavo.loading.schemes.base import Scheme, refuse
from octavo.loading.schemes.rules import Rule, all_but


class _Method(NamedTuple):
    read_rules: Callable[[dict[str, Any], dict[str, Any]], list[Rule]]  # of its own and all fields
    other_names: tuple[str, ...] = ()  # for `--quantization`, where vLLM's also choose a kernel


_METHODS = {
    "fp8": _Method(fp8.read_rules),
    "mxfp4": _Method(fp4.read_rules, ("gpt_oss_mxfp4",)),
    "awq": _Method(awq.read_rules, ("awq_marlin", "auto_awq", "moe_wna16")),
    "gptq": _Method(gptq.read_rules, ("gptq_marlin", "auto_gptq", "moe_wna16")),
    "auto-round": _Method(auto_round.read_rules, ("inc",)),
    "compressed-tensors": _Method(compressed_tensors.read_rules, ("fp8",)),
    "modelopt": _Method(modelopt.read_rules, ("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")),
    "torchao": _Method(torchao.read_rules),
}
# Where each tool has kept what config.json may not say.
_OWN_FILES = {
    "modelopt": "hf_quant_config.json",
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
}


@dataclass(frozen=True)
class Quantization:
    name: str
    compressed: bool  # otherwise the weights are held as floats, which a CPU is quicker with
    rules: Sequence[Rule]
    at_load: bool = False  # the checkpoint itself is not quantized
    # A start asks several times about each of what may be 100,000 experts' matrices.
    _known: dict[str, Scheme | None] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    def scheme_of(self, module: str) -> Scheme | None:
        """What the configuration says. Its lists are often wrong, so stored tensors overrule it."""
        if module not in self._known:
            self._known[module] = next((r.scheme for r in self.rules if module in r.modules), None)
        return self._known[module]


def read_quantization(
    checkpoint: Checkpoint, asked: str | None, device: torch.device
) -> Quantization | None:
    """`asked` is the value of `--quantization`."""
    fields = checkpoint.read_json("config.json")
    fields = {**(fields.get("text_config") or {}), **fields}
    compressed = device.type != "cpu"
    if (config := _declared(checkpoint, fields)) is None:
        if asked is None:
            return None
        if asked not in ("fp8", "fp8_per_channel"):
            raise StartupError(
                f"--quantization {asked} cannot be applied at load: pass fp8, or leave it out."
            )
        rules = all_but((), fp8.Fp8(None, fp8_inputs=True))
        return Quantization("fp8", compressed, rules, at_load=True)
    name = str(config.get("quant_method") or "an unnamed method").lower()
    if name not in _METHODS:
        refuse(name)
    if asked not in (None, name, *_METHODS[name].other_names):
        raise StartupError(
            f"--quantization {asked} does not fit a checkpoint that is quantized with "
            f"{name}: leave the flag out."
        )
    return Quantization(name, compressed, _METHODS[name].read_rules(config, fields))


def _declared(checkpoint: Checkpoint, fields: dict[str, Any]) -> dict[str, Any] | None:
    config = fields.get("quantization_config") or fields.get("compression_config")
    if not config:
        for method, file_name in _OWN_FILES.items():
            if own := checkpoint.read_json(file_name):
                return {"quant_method": method} | own
        return None
    if not isinstance(config, dict):
        refuse(f"{config!r:.60} in a form that cannot be read")
    if config.get("quant_method") == "modelopt" or "quant_algo" in config:
        # What config.json repeats of ModelOpt's own file is not always all of it.
        return checkpoint.read_json(_OWN_FILES["modelopt"]) | config | {"quant_method": "modelopt"}
    return config
