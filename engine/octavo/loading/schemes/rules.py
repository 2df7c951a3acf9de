"""Which modules a configuration gives to which scheme. The first rule that matches decides."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from octavo.errors import StartupError
from octavo.loading.schemes.base import Scheme

# A text model inside a multimodal one has had each of these prefixes.
_PREFIXES: tuple[str, ...] = ("model.", "model.language_model.", "language_model.model.")
_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")


class Modules:
    """An entry is a regular expression after `re:`, or else part of a name, with `*` for any."""

    def __init__(self, entries: Iterable[str]) -> None:
        # Lists can name every expert, so whole names are looked up and not searched for.
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        parts = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(_compiled(entry.removeprefix("re:")))
            elif (name := _PREFIX.sub("model.", entry)).startswith("model.") and "*" not in name:
                self._names.add(name.rstrip("."))
            else:
                parts.append(".*".join(map(re.escape, name.rstrip(".").split("*"))))
        self._parts = re.compile(rf"(^|\.)({'|'.join(parts)})(\.|$)") if parts else None

    def __contains__(self, module: str) -> bool:
        module = _PREFIX.sub("model.", module)
        ancestors = accumulate(module.split("."), "{}.{}".format)
        if self._names and not self._names.isdisjoint(ancestors):
            return True
        if self._parts and self._parts.search(module):
            return True
        prefixes, rest = _PREFIXES, module.removeprefix("model.")
        if rest == module:
            prefixes = ("", "language_model.")
        return any(each.match(prefix + rest) for each in self._patterns for prefix in prefixes)


class Rule(NamedTuple):
    modules: Modules
    scheme: Scheme | None  # None leaves them in floats


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise StartupError(
            f"The quantization's pattern {pattern!r} is broken ({error}): mend it in config.json."
        ) from None


ALL = Modules(["re:"])
# A rule for no module declares a scheme that the checkpoint's tensors may still turn out to have.
NONE = Modules([])
EXPERTS = Modules(["experts"])
# Published checkpoints leave heads and routers unquantized, often without saying so.
HEADS = Modules(["lm_head", "head", "embed_out"])
ROUTERS = Modules(["gate", "router", "v_router", "shared_expert_gate"])


def all_but(ignored: Iterable[str] | None, scheme: Scheme | None) -> list[Rule]:
    spared = Modules(ignored or ()), HEADS, ROUTERS
    return [*(Rule(modules, None) for modules in spared), Rule(ALL, scheme)]
