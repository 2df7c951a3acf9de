"""GLM-OCR's text model: GLM-4 without biases, and with whole heads rotated."""

from typing import ClassVar

from octavo.kv_cache.storage import CacheRegistry
from octavo.loading.config import Count, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.glm4 import Glm4


class GlmOcr(Glm4, kw_only=True):
    fits_float16: ClassVar = True
    rope_defaults: ClassVar = {}

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = None
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    num_nextn_predict_layers: Count = 1

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        self.skip_mtp_layers(weights, self.num_nextn_predict_layers)
        return super().build(weights, cache)
