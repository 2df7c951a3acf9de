"""The sampling settings that a model's makers recommend."""

from collections.abc import Mapping
from typing import Any

from octavo.errors import InvalidRequest, StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.sampling_params import SamplingParams
from octavo.text.validation import check_params

GENERATION_CONFIGS = ("auto", "vllm")

_PARAM_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def sampling_defaults(
    checkpoint: Checkpoint, source: str, overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Arguments for `SamplingParams`, from `generation_config.json` unless `source` is "vllm"."""
    if source not in GENERATION_CONFIGS:
        raise StartupError(f"--generation-config cannot be {source!r}: choose auto or vllm.")
    if unknown := set(overrides or ()) - set(_PARAM_NAMES):
        raise StartupError(
            f"--override-generation-config cannot set {min(unknown)!r}: "
            f"choose from {', '.join(_PARAM_NAMES)}."
        )
    config = checkpoint.read_json("generation_config.json") if source == "auto" else {}
    config.update(overrides or {})
    defaults = {
        name: config[key] for key, name in _PARAM_NAMES.items() if config.get(key) is not None
    }
    try:
        check_params(SamplingParams(**defaults), vocab_size=0)
    except InvalidRequest as error:
        raise StartupError(
            f"In the generation config, {error} Mend it with --override-generation-config."
        ) from None
    return defaults
