"""The text models of GLM-4.1V to 4.6V and GLM-OCR: GLM-4 and GLM-4.5 with other defaults."""

from typing import ClassVar

from octavo.kv_cache.storage import CacheRegistry
from octavo.loading.config import Count, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.glm4 import Glm4
from octavo.models.glm4_moe import Glm4Moe


class Glm4V(Glm4, kw_only=True):
    rope_defaults: ClassVar = {}

    head_dim: Size | None = None
    max_position_embeddings: Size = 32768
    rms_norm_eps: float = 1e-5


class Glm4VMoe(Glm4Moe, kw_only=True):
    max_position_embeddings: Size = 65536
    attention_bias: bool = True


class GlmOcr(Glm4V, kw_only=True):
    fits_float16: ClassVar = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    attention_bias: bool = False
    num_nextn_predict_layers: Count = 1

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        self.skip_mtp_layers(weights, self.num_nextn_predict_layers)
        return super().build(weights, cache)
