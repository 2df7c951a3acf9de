"""An operator's settings for structured output, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from octavo.errors import StartupError

# Constrained output always uses llguidance, so there is no backend to choose or fall back to.
_WITHOUT_EFFECT = ("backend", "disable_fallback")


@dataclass(frozen=True)
class StructuredOutputsConfig:
    disable_any_whitespace: bool = False  # JSON has no space after a comma or a colon
    disable_additional_properties: bool = False  # an object that lists properties has no others
    enable_in_reasoning: bool = False  # a model does not think freely before a constraint binds
    reasoning_parser: str = ""  # another way to give --reasoning-parser

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any] | None) -> "StructuredOutputsConfig":
        """Raises `StartupError` for a key that is unknown or has a value of the wrong type."""
        types = {field.name: type(field.default) for field in fields(cls)}
        values = {key: value for key, value in (given or {}).items() if key not in _WITHOUT_EFFECT}
        for key, value in values.items():
            if key not in types:
                raise StartupError(
                    f"structured_outputs_config has no key {key!r}: use {', '.join(types)}."
                )
            if not isinstance(value, types[key]):
                wanted = "true or false" if types[key] is bool else "a string"
                raise StartupError(
                    f"structured_outputs_config.{key} must be {wanted}, not {value!r}."
                )
        return cls(**values)
