"""Has transformers build and fill a model, with its own classes and never a checkpoint's."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from octavo.loading.config import Fields
from octavo.models.transformers_backend.refusal import Unsupported

# The first three can name code on the hub. The others change what a forward pass returns.
_DROPPED_FIELDS = re.compile(
    r"_?(attn|experts)_implementation\w*|auto_map|fusion_config"
    r"|return_dict|output_(attentions|hidden_states|router_logits)"
)
# Towers, heads for drafts, and the masks and angles that older checkpoints stored.
_UNUSED_TENSORS = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|mtp|rotary_emb)\."
    r"|\.(attn|attention)\.(masked_)?bias$"
)


def read_classes(fields: Fields) -> tuple[Any, Any]:
    """The model's class, and the configuration that it takes."""
    model_type = str(fields.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise Unsupported(
            f"transformers {transformers.__version__} does not know the type {model_type}, and a "
            "checkpoint's own code is never run: upgrade transformers, or choose another model"
        )
    config_class = CONFIG_MAPPING[model_type]
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(f"{model_type} is not a causal language model there")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    known = {name.lower() for name in transformers.__all__}  # `dir` takes quadratic time
    for name in fields.get("architectures") or ():
        if str(name).lower() not in known:
            raise Unsupported(
                f"transformers has no class {name}, and a checkpoint's own code is never run"
            )
    config = config_class.from_dict(config_class._decode_special_floats(_cleaned(fields)))
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder")
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.text_config
    return model_class, config


def new_module(model_class: Any, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """With random weights, or with none on the meta device."""
    with device:
        module = model_class._from_config(config, dtype=dtype, attn_implementation="eager")
    return module.eval().requires_grad_(False)


def load_module(
    model_class: Any, config: Any, folder: Path, dtype: torch.dtype, device: torch.device
) -> Any:
    """Only transformers knows how it renames and fuses each type's published tensors."""
    module, report = model_class.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        generation_config=transformers.GenerationConfig(),  # The front end reads the real one.
        local_files_only=True,
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # They are then reported, and refused below by name.
        output_loading_info=True,
    )
    # transformers would go on, with random values in place of those that it lacks.
    remedy = "download it again, or check that config.json belongs to it"
    for fault, names in (
        ("lacks the tensor", report["missing_keys"]),
        ("has another shape for", [name for name, *_ in report["mismatched_keys"]]),
        (
            "holds the unexpected tensor",
            [name for name in report["unexpected_keys"] if not _UNUSED_TENSORS.search(name)],
        ),
    ):
        if names:
            raise Unsupported(f"the checkpoint {fault} {min(names)}: {remedy}")
    # Loading straight onto a GPU would need the package accelerate.
    return module.to(device).eval().requires_grad_(False)


def _cleaned(fields: Fields) -> Fields:
    return {
        name: _cleaned(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not _DROPPED_FIELDS.fullmatch(name)
    }
