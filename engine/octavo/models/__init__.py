"""The model families, by the `model_type` of their configuration."""

from octavo.models.gpt_neox import gpt_neox
from octavo.models.llama import llama

FAMILIES = {
    "gpt_neox": gpt_neox,
    "llama": llama,
    "mistral": llama,
    "qwen2": llama,
    "qwen3": llama,
}
