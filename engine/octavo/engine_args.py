"""Reads the keyword arguments of `LLM` and `EngineArgs`, which are vLLM's."""

import os
from dataclasses import fields
from typing import Any

from octavo.errors import InvalidRequest, StartupError
from octavo.options import EngineOptions, FrontendOptions
from octavo.vllm_options import SERVER_ONLY, VLLM_OPTIONS
from octavo.vllm_review import is_shown, merge_speculation, review_options

# Scripts for older versions of vLLM pass `disable_log_requests`.
LACKING = VLLM_OPTIONS | SERVER_ONLY | {"disable_log_requests": SERVER_ONLY["enable_log_requests"]}
_REMEDIES = {
    "lora_request": "adapters work only on models that generate, so merge this one",
    "mm_processor_kwargs": "put it in each prompt's dictionary",
    "tokenization_kwargs": "use truncate_prompt_tokens, or give token ids",
}


def read_options(model: str, **given: Any) -> tuple[EngineOptions, FrontendOptions]:
    """Raises `StartupError` for a bad value, and `TypeError` for an unknown name."""
    if model is None:
        raise StartupError("Name a model: a folder, or a name on the hub.")
    review_options(given, _as_typed, LACKING)
    merge_speculation(given)
    given = {name: value for name, value in given.items() if name not in LACKING}
    if given.get("max_model_len") in (-1, "auto"):
        del given["max_model_len"]
    if given.get("dtype") is not None:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    if isinstance(given.get("chat_template"), os.PathLike):
        given["chat_template"] = os.fspath(given["chat_template"])
    names = given.keys() & {field.name for field in fields(FrontendOptions)}
    for_frontend = {name: value for name in names if (value := given.pop(name)) is not None}
    return EngineOptions(model=str(model), **given), FrontendOptions(**for_frontend)


def refuse_given(**arguments: Any) -> None:
    """For the arguments of vLLM's methods that Octavo takes only when they are empty."""
    for name, value in arguments.items():
        if value:
            raise InvalidRequest(f"{name} is not supported here: {_REMEDIES[name]}.", name)


def _as_typed(name: str, value: Any) -> str:
    return f"{name}={value!r}" if is_shown(value) else name
