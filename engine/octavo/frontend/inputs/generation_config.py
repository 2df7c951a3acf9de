"""A model's generation config: each key that changes an answer is honoured, or refused by name."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from octavo.errors import InvalidRequest, StartupError
from octavo.frontend.inputs.validation import check_params
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import Count
from octavo.sampling_params import SamplingParams

GENERATION_CONFIGS = ("auto", "vllm")

# The keys that are defaults for a request's fields.
_PARAM_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "skip_special_tokens": "skip_special_tokens",
}
# The keys that Octavo cannot honour, with the values, beside null, that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "constraints": ([],),
    "force_words_ids": ([],),
    "dola_layers": (),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_IF_SAMPLING = {
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": (0,)}


class GenerationConfig(Struct, kw_only=True):
    """The names are those of transformers. `ModelRules` applies the keys that forbid tokens."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    stop_strings: str | list[str] | None = None
    skip_special_tokens: bool | None = None

    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []
    sequence_bias: list[tuple[tuple[int], float]] = []
    no_repeat_ngram_size: Count = 0
    min_length: Count = 0

    def params(self, given: Mapping[str, Any], **fallbacks: Any) -> SamplingParams:
        """What a request has `given`, over the model's defaults, over `fallbacks`."""
        stated = {name: getattr(self, key) for key, name in _PARAM_NAMES.items()}
        defaults = {name: value for name, value in stated.items() if value is not None}
        if self.do_sample is False:
            defaults["temperature"] = 0.0
        params = SamplingParams(**{**fallbacks, **defaults, **given})
        # A default must not make a request invalid.
        if "min_tokens" not in given and params.max_tokens is not None:
            params.min_tokens = max(0, min(params.min_tokens, params.max_tokens))
        elif "max_tokens" not in given and params.max_tokens is not None:
            params.max_tokens = max(params.min_tokens, params.max_tokens)
        return params


def read_generation_config(
    checkpoint: Checkpoint, source: str, overrides: Mapping[str, Any] | None
) -> GenerationConfig:
    """The checkpoint's, unless `source` is "vllm". An override of null removes a key."""
    if source not in GENERATION_CONFIGS:
        raise StartupError(f"--generation-config cannot be {source!r}: choose auto or vllm.")
    overrides = overrides or {}
    check_overrides(overrides)
    fields = _stated(checkpoint) if source == "auto" else {}
    if overrides.get("temperature") is not None and fields.get("do_sample") is False:
        del fields["do_sample"]
    fields = {key: value for key, value in {**fields, **overrides}.items() if value is not None}
    by_mode = _UNSUPPORTED_IF_SAMPLING if fields.get("do_sample") else _UNSUPPORTED_IF_GREEDY
    for key, harmless in {**_UNSUPPORTED, **by_mode}.items():
        if key in fields and fields[key] not in harmless:
            raise StartupError(
                f"The generation config sets {key} to {fields[key]!r:.60}, which Octavo does not "
                f"support: drop it with --override-generation-config '{json.dumps({key: None})}'."
            )
    try:
        config = msgspec.convert(fields, GenerationConfig, strict=False)
        check_params(config.params({}, max_tokens=None), vocab_size=0)
    except (msgspec.ValidationError, InvalidRequest) as error:
        raise StartupError(
            f"The generation config is invalid or unsupported ({str(error).rstrip('.')}): "
            "mend it with --override-generation-config."
        ) from None
    return config


def check_overrides(overrides: Mapping[str, Any]) -> None:
    honoured = GenerationConfig.__struct_fields__
    known = {*honoured, *_UNSUPPORTED, *_UNSUPPORTED_IF_SAMPLING, *_UNSUPPORTED_IF_GREEDY}
    if unknown := overrides.keys() - known:
        raise StartupError(
            f"--override-generation-config cannot set {min(unknown)!r}: "
            f"choose from {', '.join(honoured)}."
        )


def _stated(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older checkpoints have no file for these keys, and keep them in `config.json`."""
    fields = checkpoint.read_json("generation_config.json")
    if (checkpoint.folder / "generation_config.json").exists():
        return fields
    return checkpoint.read_json("config.json")
