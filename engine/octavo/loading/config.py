"""A model's `config.json`, with transformers' defaults filled in."""

from collections.abc import Collection
from typing import Any

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint

Config = Any  # a transformers configuration; its attributes depend on the family


def read_config(checkpoint: Checkpoint, model_types: Collection[str]) -> Config:
    fields = checkpoint.read_json("config.json")
    if not fields:
        raise StartupError(
            f"{checkpoint.name} has no config.json: give a Hugging Face model folder."
        )
    model_type = fields.pop("model_type", None)
    architectures = fields.get("architectures") or []
    generates = not architectures or any(name.endswith("ForCausalLM") for name in architectures)
    if model_type not in model_types or not generates:
        raise StartupError(
            f"{checkpoint.name} is a {(architectures or [model_type])[0]} model, which Octavo does "
            f"not support: choose a text generator of type {', '.join(sorted(model_types))}."
        )
    if quantization := fields.get("quantization_config"):
        raise StartupError(
            f"{checkpoint.name} is quantized with {quantization.get('quant_method')}, which Octavo "
            "does not support: choose the unquantized checkpoint."
        )
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(model_type, **fields)
    except Exception as error:  # its validators raise many kinds
        reason = " ".join(str(error).split())
        raise StartupError(
            f"{checkpoint.name}'s config.json is invalid ({reason}): mend it."
        ) from None


def context_limit(config: Config, asked: int | None) -> int:
    """The longest sequence to prepare for."""
    limit: int = config.max_position_embeddings
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if asked is not None and asked > limit:
        raise StartupError(
            f"--max-model-len {asked} is more than the model's limit: lower it to {limit}."
        )
    return asked or limit
