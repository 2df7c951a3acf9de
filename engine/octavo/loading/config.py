"""A model's `config.json`, checked and with its family's defaults filled in.

transformers could do this, but importing it beside torch takes longer than the rest of a start.
"""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, kw_only=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class Config(Struct, kw_only=True):
    """What every family has. The names and defaults are those of transformers."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False
    dtype: str | None = None
    rope_parameters: Rope

    @property
    def unstretched_length(self) -> int:
        return self.rope_parameters.original_max_position_embeddings or self.max_position_embeddings

    def context_limit(self, asked: int | None) -> int:
        """The longest sequence to prepare for."""
        limit, rope = self.max_position_embeddings, self.rope_parameters
        if rope.rope_type == "yarn":
            limit = max(limit, int(self.unstretched_length * rope.factor))
        if asked is not None and asked > limit:
            raise StartupError(
                f"--max-model-len {asked} is more than the model's limit: lower it to {limit}."
            )
        return asked or limit


C = TypeVar("C", bound=Config)


def read_config(checkpoint: Checkpoint, families: Mapping[str, type[C]]) -> C:
    fields, name = checkpoint.read_json("config.json"), checkpoint.name
    if not fields:
        raise StartupError(f"{name} has no config.json: give a Hugging Face model folder.")
    model_type, architectures = fields.get("model_type"), fields.get("architectures") or []
    generates = not architectures or any(
        str(each).endswith("ForCausalLM") for each in architectures
    )
    if str(model_type) not in families or not generates:
        raise StartupError(
            f"{name} is a {(architectures or [model_type])[0]} model, which Octavo does not "
            f"support: choose a text generator of type {', '.join(sorted(families))}."
        )
    if quantization := fields.get("quantization_config"):
        method = (
            quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        )
        raise StartupError(
            f"{name} is quantized with {method}, which Octavo does not "
            "support: choose the unquantized checkpoint."
        )
    try:
        return msgspec.convert(_in_current_names(fields), families[str(model_type)])
    except (msgspec.ValidationError, TypeError) as error:
        raise StartupError(f"The config.json of {name} is invalid ({error}): mend it.") from None


def _in_current_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Before transformers 5, RoPE's settings lay about under several names."""
    stated = {**(fields.get("rope_scaling") or fields.get("rope_parameters") or {})}
    older = {
        "rope_type": stated.get("type"),
        "rope_theta": fields.get("rope_theta") or fields.get("rotary_emb_base"),
        "partial_rotary_factor": fields.get("partial_rotary_factor") or fields.get("rotary_pct"),
    }
    rope = {
        key: value for part in (older, stated) for key, value in part.items() if value is not None
    }
    return {"dtype": fields.get("torch_dtype"), **fields, "rope_parameters": rope}
