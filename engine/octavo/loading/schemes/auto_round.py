"""AutoRound, which stores integers in GPTQ's or AWQ's layout."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from msgspec import Struct

from octavo.loading.schemes.awq import Awq
from octavo.loading.schemes.base import Scheme, parse, refuse
from octavo.loading.schemes.gptq import Gptq
from octavo.loading.schemes.rules import ALL, HEADS, ROUTERS, Modules, Rule

_IS_PATTERN = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Settings(Struct):
    """Those that `extra_config` can override."""

    bits: int
    group_size: int = 128
    sym: bool = True
    data_type: str = "int"


class _Stated(Struct):
    packing_format: str | None = None
    backend: str = "auto"  # named the packing in older versions
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None


def read_rules(config: dict[str, Any], model: dict[str, Any]) -> list[Rule]:
    stated = parse("auto-round", config, _Stated)
    packing = stated.packing_format or ("gptq" if stated.backend == "auto" else stated.backend)
    overridden = defaultdict(list)
    for name, overrides in (stated.extra_config or {}).items():
        entry = f"re:.*(?:{name})" if _IS_PATTERN.search(name) else name
        overridden[_scheme(config | overrides, packing)].append(entry)
    blocks = stated.block_name_to_quantize
    blocks = blocks.split(",") if isinstance(blocks, str) else blocks
    return [
        *(Rule(Modules(entries), scheme) for scheme, entries in overridden.items()),
        Rule(HEADS, None),
        Rule(ROUTERS, None),
        Rule(Modules(blocks) if blocks else ALL, _scheme(config, packing)),
    ]


def _scheme(fields: dict[str, Any], packing: str) -> Scheme | None:
    stated = parse("auto-round", fields, _Settings)
    if stated.bits >= 16:
        return None
    if stated.data_type not in ("int", "int_sym", "int_asym"):
        refuse(f"auto-round of type {stated.data_type}")
    settings = stated.bits, stated.group_size, stated.sym
    if "awq" in packing:
        return Awq(*settings).checked("auto-round")
    if "gptq" not in packing and packing != "auto_round":
        refuse(f"auto-round packed as {packing}")
    return Gptq(*settings, lowers_zeros="gptq" in packing).checked("auto-round")
