"""Free text in which a trigger commits the model to one of several tagged JSON values."""

from collections.abc import Mapping
from typing import Any

from octavo.constraints import lark

MAX_STRUCTURES = 2_000  # and as many triggers, since each structure is compared with them all


def structural_tag_grammar(spec: dict[str, Any], added_tokens: Mapping[str, int]) -> str:
    """Raises `ValueError` unless `spec` is a list of `structures` with their `triggers`."""
    if unknown := spec.keys() - {"type", "structures", "triggers"}:
        raise ValueError(
            f"a structural tag takes `structures` and `triggers`, not `{min(unknown)}`."
        )
    match spec:
        case {"structures": [_, *_] as structures, "triggers": [_, *_] as triggers}:
            if not all(isinstance(trigger, str) and trigger for trigger in triggers):
                raise ValueError("each trigger must be a string that is not empty.")
        case _:
            raise ValueError("a structural tag needs one or more `structures` and `triggers`.")
    if max(len(structures), len(triggers)) > MAX_STRUCTURES:
        raise ValueError(
            f"a structural tag takes at most {MAX_STRUCTURES:,} structures, and as many triggers."
        )

    tags = [f"tag_{index}" for index in range(len(structures))]
    rules = [f"start: ({' | '.join(tags)})* TEXT", "TEXT: /(?s:.*)/"]
    for tag, structure in zip(tags, structures, strict=True):
        match structure:
            case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
                trigger = next(filter(begin.startswith, triggers), None)
            case _:
                raise ValueError("each structure needs `begin`, `schema` and `end`.")
        if trigger is None:
            raise ValueError(f"{begin!r} starts with none of the triggers.")
        rest = f"{lark.json_value(schema)} {lark.literal(end, added_tokens)}"
        # The trigger binds even when it is spelled out although it has a token of its own.
        opening = f"{tag}_trigger {lark.literal(begin.removeprefix(trigger), added_tokens)}"
        if any(map(begin.startswith, added_tokens)):
            opening += f" | TEXT {lark.literal(begin, added_tokens)}"
        rules.append(f"{tag}_trigger[lazy]: TEXT {lark.literal(trigger)}")
        rules.append(f"{tag}: ({opening}) {rest}")
    return "\n".join(rules)
