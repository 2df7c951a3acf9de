"""Reads the keyword arguments of `LLM` and `AsyncEngineArgs`, which are vLLM's."""

from dataclasses import fields
from typing import Any

from octavo.options import EngineOptions, FrontendOptions
from octavo.vllm_options import VLLM_OPTIONS, review_vllm_option

_SERVER_ONLY = ("disable_log_stats", "enable_log_requests")  # vLLM's scripts pass them


class AsyncEngineArgs:
    """The arguments of `LLM`, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str, **options: Any) -> None:
        vars(self).update(options, model=model)


def read_options(model: str, **given: Any) -> tuple[EngineOptions, FrontendOptions]:
    """Raises `StartupError` for a bad value, and `TypeError` for an unknown name."""
    for name in _SERVER_ONLY:
        given.pop(name, None)
    for name in [name for name in given if name in VLLM_OPTIONS]:
        value = given.pop(name)
        review_vllm_option(name, value, f"{name}={value!r}")
    if given.get("max_model_len") in (-1, "auto"):
        del given["max_model_len"]
    if "dtype" in given:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    names = given.keys() & {field.name for field in fields(FrontendOptions)}
    for_frontend = {name: value for name in names if (value := given.pop(name)) is not None}
    return EngineOptions(model=str(model), **given), FrontendOptions(**for_frontend)
