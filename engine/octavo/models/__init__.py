"""The model families, by the `model_type` of their configuration."""

from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import read_config
from octavo.models.base import Family
from octavo.models.gpt_neox import GptNeoX
from octavo.models.llama import Llama, Mistral, Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {
    "gpt_neox": GptNeoX,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def read_family(checkpoint: Checkpoint) -> Family:
    return read_config(checkpoint, FAMILIES)
