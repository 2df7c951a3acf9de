"""Applies the tables of `vllm_options.py` to what a user has given."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from octavo.errors import StartupError
from octavo.logs import logger
from octavo.options import BLOCK_SIZES
from octavo.vllm_options import EQUIVALENT_VALUES, VLLM_OPTIONS, VllmOption

_TASKS = {
    "generate": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
}
_SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def review_options(
    given: dict[str, Any],
    spell: Callable[[str, Any], str],
    table: Mapping[str, VllmOption] = VLLM_OPTIONS,
) -> None:
    """Rewrites `given` in Octavo's terms, and logs each option that has no effect.

    Raises `StartupError` with a line for each refusal. `spell` gives an option as it was typed.
    """
    _translate_retired(given)
    _translate_offloading(given)
    _drop_whole_shares(given)
    if str(given.get("quantization")).lower() in ("", "none"):
        given["quantization"] = None
    refusals = []
    for name, value in given.items():
        if value is None:
            continue
        if reason := _why_default_will_do(name, value):
            logger.info("%s has no effect: %s.", spell(name, value), reason)
            given[name] = None
        elif (option := table.get(name)) and not option.is_refused:
            logger.info("%s has no effect: %s.", spell(name, value), option.reason)
        elif option and not _is_harmless(option, _parsed(value)):
            refusals.append(f"{spell(name, value)} is not supported: {option.reason}.")
    if refusals:
        raise StartupError("\n".join(refusals))


def merge_speculation(given: dict[str, Any]) -> None:
    """Moves `spec_method` and its kin into `speculative_config`."""
    short = {key: given.pop(name, None) for name, key in _SPECULATION_KEYS.items()}
    if short := {key: value for key, value in short.items() if value is not None}:
        given["speculative_config"] = {**(given.get("speculative_config") or {}), **short}


def is_shown(value: Any) -> bool:
    """An object is left out of messages, since it may hold the credentials of a store."""
    return isinstance(_parsed(value), str | int | float | list) and "{" not in str(value)


def _translate_retired(given: dict[str, Any]) -> None:
    """What cannot be translated stays, to be refused."""
    if newer := _TASKS.get(str(given.get("task"))):
        given |= {name: given.get(name) or value for name, value in newer.items()} | {"task": None}
    if isinstance(config := _parsed(given.get("override_pooler_config")), dict):
        given["pooler_config"] = given.get("pooler_config") or config
        given["override_pooler_config"] = None
    for name, kind in (("rope_scaling", dict), ("rope_theta", int | float)):
        overrides = given.get("hf_overrides") or {}
        if (value := _parsed(given.get(name))) and isinstance(value, kind):
            given |= {"hf_overrides": {name: value, **overrides}, name: None}


def _translate_offloading(given: dict[str, Any]) -> None:
    """The long form of `kv_offloading_size`. Any other connector stays, to be refused."""
    match _parsed(given.get("kv_transfer_config")):
        case {
            "kv_connector": "OffloadingConnector" | "SimpleCPUOffloadConnector",
            "kv_connector_extra_config": {"cpu_bytes_to_use": int(size) | float(size)},
        }:
            given["kv_offloading_size"] = given.get("kv_offloading_size") or size / 2**30
            given["kv_transfer_config"] = None


def _drop_whole_shares(given: dict[str, Any]) -> None:
    """These give a server its share of the engines. One that is not all of them is refused."""
    size = given.get("data_parallel_size") or 1
    if _parsed(given.get("data_parallel_size_local")) == size:
        given["data_parallel_size_local"] = None
    if size == 1 and _parsed(given.get("data_parallel_rank")) == 0:
        given["data_parallel_rank"] = None


def _why_default_will_do(name: str, value: Any) -> str | None:
    if name == "block_size" and type(value) is int and value > 0 and value not in BLOCK_SIZES:
        return f"a block holds {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]} tokens, in powers of two"
    return EQUIVALENT_VALUES.get(name, {}).get(value) if isinstance(value, str) else None


def _is_harmless(option: VllmOption, value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(each in ("", "None") for each in value)
    if value is None or value is False or value in ("", "None", {}):
        return True
    if option.harmful_key and isinstance(value, Mapping):
        return not value.get(option.harmful_key)
    if option.harmless_from is not None and isinstance(value, int | float):
        return value >= option.harmless_from
    return value in option.harmless_values


def _parsed(value: Any) -> Any:
    """A command line gives numbers and objects as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
