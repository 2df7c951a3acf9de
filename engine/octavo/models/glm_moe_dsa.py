"""GLM-5: DeepSeek-V3.2, in which a layer may read the rows that an earlier one chose."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal

from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import DecoderLayer
from octavo.layers.indexer import IndexerSize
from octavo.loading.config import Fields, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.deepseek_v3 import MLA, DeepSeekV32, SparseMLA
from octavo.models.glm4_moe import OTHER_NAMES


class GlmMoeDsa(DeepSeekV32, kw_only=True):
    interleaves_indexer: ClassVar = True
    other_names: ClassVar = OTHER_NAMES | {"num_experts": "n_routed_experts"}
    only: ClassVar = DeepSeekV32.only | {"indexer_rope_interleave": (True,)}

    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    intermediate_size: Size = 12288
    n_group: Size = 1
    topk_group: Size = 1
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    index_n_heads: IndexerSize = 32
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        if fields.get("indexer_types") is None and (pattern := fields.get("index_topk_pattern")):
            names = {"F": "full", "S": "shared"}
            fields = fields | {"indexer_types": [names.get(each, each) for each in pattern]}
        return super().in_current_names(fields)

    def has_indexer(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # The MTP layer has its own.
            return True
        if self.indexer_types is not None:
            return self.indexer_types[layer] == "full"
        return max(layer + 1 - self.index_skip_topk_offset, 0) % max(self.index_topk_freq, 1) == 0

    def attention(
        self, weights: Weights, cache: CacheRegistry, name: str, cos_sin_cache: Tensor, layer: int
    ) -> MLA:
        if self.has_indexer(layer):
            return super().attention(weights, cache, name, cos_sin_cache, layer)
        weights.skip(f"{name}.indexer.")  # Sharing can be turned on after training.
        return SparseMLA(self, weights, cache, name, cos_sin_cache, _Inherited())

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        model, attentions = super().build(weights, cache), []
        for layer in model.layers:
            assert isinstance(layer, DecoderLayer) and isinstance(layer.attention, SparseMLA)
            attentions.append(layer.attention)
        for earlier, later in pairwise(attentions):
            if isinstance(later.choose, _Inherited):
                earlier.pass_on = later.choose.receive
        return model

    def __post_init__(self) -> None:
        self.check_covers_layers("indexer_types", self.indexer_types)
        if not self.has_indexer(0):
            raise ValueError("indexer_types gives the first layer no indexer")


@dataclass
class _Inherited:
    """The rows that the layer before read. They are held only until this layer has them."""

    rows: Tensor | None = None

    def receive(self, rows: Tensor) -> None:
        self.rows = rows

    def __call__(self, x: Tensor, q_low: Tensor, batch: Batch) -> Tensor:
        rows, self.rows = self.rows, None
        assert rows is not None
        return rows
