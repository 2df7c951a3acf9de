"""A model's `config.json`, checked and with its family's defaults filled in.

transformers could do this, but importing it beside torch takes longer than the rest of a start.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.options import EngineOptions

Size = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Fields = dict[str, Any]

# Models that hold a text model beside a vision or audio tower, and that text model's usual type.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "glm_ocr": "glm_ocr_text",
    "hunyuan_vl": "hunyuan_vl_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "mllama": "mllama_text_model",
    "paddleocr_vl": "paddleocr_vl_text",
    "phi3_v": "phi3",
    "qwen2_5_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "smolvlm": "llama",
}
ENCODER_TYPES = ("bert", "camembert", "roberta", "xlm-roberta")
# These differ from their families only in what images do.
_SAME_AS = {"qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
# These wrappers were published with the text model's fields among their own.
_FLAT = ("hunyuan_vl", "paddleocr_vl", "phi3_v", "qwen2_5_vl")
# A text model's field that transformers does not apply inside this wrapper.
_LOST_IN_WRAPPER = {"gemma3": "final_logit_softcapping", "mistral3": "layer_types"}
# What transformers lets any family say.
_ALWAYS_ONLY = {"is_causal": (True,), "add_cross_attention": (False,), "per_layer_config": ({},)}


class Rope(Struct, kw_only=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []
    llama_4_scaling_beta: float = 0.0  # Only Ministral 3 reads it.

    def longrope_threshold(self, max_length: int) -> int:
        """The length past which a sequence takes the long factors, or 0 if none can pass it."""
        trained = self.original_max_position_embeddings
        return trained if self.rope_type == "longrope" and trained < max_length else 0


class Config(Struct, kw_only=True):
    """What every family has. The names and defaults are those of transformers."""

    # This maps a name that some files use to the field that it sets.
    other_names: ClassVar[Mapping[str, str]] = {}
    rope_defaults: ClassVar[Fields] = {}
    # These fields are not implemented. Each may be null or have one of the listed values.
    only: ClassVar[Fields] = {}
    fits_float16: ClassVar[bool] = True
    has_several_ropes: ClassVar[bool] = False
    reads_positions: ClassVar[bool] = False  # Something other than RoPE reads the positions.
    # These RoPE types multiply the context's length by their `factor`.
    lengthening_ropes: ClassVar[tuple[str, ...]] = ("linear", "yarn")

    model_type: str
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False
    dtype: str | None = None
    rope_parameters: Rope  # Where layers differ, this is the global layers' RoPE.

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        """A file's fields as this class names them. A family with more history extends this."""
        renamed = {new: fields[old] for old, new in cls.other_names.items() if old in fields}
        if "num_attention_heads" in fields:  # It wins over `n_head`, as in transformers.
            renamed.pop("num_attention_heads", None)
        fields = fields | renamed
        stated = fields.get("rope_scaling") or fields.get("rope_parameters")
        beside = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        return fields | {"rope_parameters": cls.rope_from(fields, beside, stated)}

    @classmethod
    def rope_from(cls, fields: Fields, *sources: Fields | None) -> Fields:
        """The fields of a `Rope`. A later source wins, and null says nothing."""
        longest = cls.setting(fields, "max_position_embeddings")
        rope = {"original_max_position_embeddings": longest, **cls.rope_defaults}
        for source in sources:
            stated = {key: value for key, value in dict(source or {}).items() if value is not None}
            rope |= {"rope_type": stated["type"], **stated} if "type" in stated else stated
        if rope.get("rope_type") == "mrope":  # On text it is the plain one.
            rope["rope_type"] = "default"
        if trained := cls.setting(fields, "original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = trained
        if rope.get("rope_type") in ("yarn", "longrope"):
            rope.setdefault("factor", longest / rope["original_max_position_embeddings"])
        # LongRoPE shifts the positions that every layer is given, and only its own table follows.
        if rope.get("rope_type") == "longrope" and (cls.has_several_ropes or cls.reads_positions):
            raise ValueError("longrope is not supported in this family")
        # transformers overlooks the setting in such a model, so its meaning is in doubt.
        if cls.has_several_ropes and rope.get("truncate") is False:
            raise ValueError("truncate cannot be false where layers have different RoPEs")
        return rope

    @classmethod
    def setting(cls, fields: Fields, name: str) -> Any:
        """What the file says of a field, or else the family's default, or else None."""
        defaults = {each.name: each.default for each in msgspec.structs.fields(cls)}
        value = fields.get(name, defaults.get(name))
        return None if value is msgspec.NODEFAULT else value

    def context_limit(self, asked: int | None) -> int:
        """The longest sequence to prepare for."""
        limit, rope = self.max_position_embeddings, self.rope_parameters
        if rope.rope_type in self.lengthening_ropes:
            limit = max(limit, int(rope.original_max_position_embeddings * rope.factor))
        if asked is not None and asked > limit:
            raise StartupError(
                f"--max-model-len {asked} is more than the model's limit: lower it to {limit}."
            )
        return asked or limit


C = TypeVar("C", bound=Config)


def read_config(checkpoint: Checkpoint, families: Mapping[str, type[C]]) -> C:
    fields, name = checkpoint.read_json("config.json"), checkpoint.name
    if not fields:
        checkpoint.refuse_adapter()
        raise StartupError(f"{name} has no config.json: give a Hugging Face model folder.")
    return config_from(fields, name, families)


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.read_json("config.json").get("model_type") in ENCODER_TYPES


def is_pooling(checkpoint: Checkpoint, options: EngineOptions) -> bool:
    """Whether the model is to give embeddings or scores. `octavo.pooling` finds out which."""
    if options.runner == "pooling" or options.convert in ("embed", "classify"):
        return True
    if is_encoder(checkpoint):
        return True
    if options.runner == "generate":
        return False
    fields = checkpoint.read_json("config.json")
    if isinstance(names := fields.get("architectures"), list) and not _generates_text(names):
        return True
    is_asked = options.pooler_config or fields.get("classifier_from_token")
    return bool(is_asked) or checkpoint.has("modules.json")


def config_from(fields: Fields, name: str, families: Mapping[str, type[C]]) -> C:
    try:
        text = _text_fields(fields)
        model_type, architectures = str(text.get("model_type")), fields.get("architectures") or []
        if model_type not in families or not _generates_text(architectures):
            raise StartupError(
                f"{name} is a {(architectures or [model_type])[0]} model, which Octavo does not "
                f"support: choose a text generator of type {', '.join(sorted(families))}."
            )
        family = families[model_type]
        text = family.in_current_names(text)
        for field, allowed in (_ALWAYS_ONLY | family.only).items():
            if text.get(field) not in (None, *allowed):
                raise StartupError(
                    f"{name} sets {field} to {json.dumps(text[field]):.60}, which Octavo does not "
                    f"support for {model_type}: choose another model."
                )
        if text["dtype"] == "float16" and not family.fits_float16:
            text["dtype"] = "bfloat16"
        return msgspec.convert(text, family)
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"The config.json of {name} is invalid ({error}): mend it.") from None


def _generates_text(architectures: list[str]) -> bool:
    endings = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"
    return not architectures or any(str(each).endswith(endings) for each in architectures)


def _text_fields(fields: Fields) -> Fields:
    """The text model's own fields, with what its wrapper says for it."""
    dtype = fields.get("dtype") or fields.get("torch_dtype")
    if (usual_type := WRAPPERS.get(str(fields.get("model_type")))) is None:
        return fields | {"dtype": dtype}
    flat = fields if fields["model_type"] in _FLAT else {}
    text = {"model_type": usual_type, **(fields.get("text_config") or flat)}
    same_as = _SAME_AS | {fields["model_type"]: usual_type}
    text["model_type"] = same_as.get(text["model_type"], text["model_type"])
    text.pop(_LOST_IN_WRAPPER.get(fields["model_type"], ""), None)
    text["dtype"] = dtype or text.get("dtype") or text.get("torch_dtype")
    tied = fields.get("tie_word_embeddings")
    if tied or (tied is not None and "tie_word_embeddings" not in text):
        text["tie_word_embeddings"] = tied
    return text
