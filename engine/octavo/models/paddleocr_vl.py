"""PaddleOCR-VL's text model, ERNIE 4.5: a Llama with one switch for all its biases."""

from typing import ClassVar

from octavo.loading.config import Fields, Size
from octavo.models.llama import Llama


class PaddleOcr(Llama, kw_only=True):
    rope_defaults: ClassVar = {"rope_theta": 500000.0}

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        biases = dict.fromkeys(("attention_bias", "mlp_bias"), fields.get("use_bias") or False)
        return super().in_current_names(fields | biases)
