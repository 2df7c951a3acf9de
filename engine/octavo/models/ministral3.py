"""Ministral 3 and Devstral 2: a Mistral whose queries grow past the trained length."""

from typing import ClassVar

import torch
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import AdjustedAttention, DecoderLayer, SelfAttention
from octavo.loading.config import Fields, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.mistral import Mistral

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral, kw_only=True):
    reads_layer_types: ClassVar = False
    reads_positions: ClassVar = True

    vocab_size: Size = 131072
    num_hidden_layers: Size = 34
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        rope = fields.get("rope_parameters") or _USUAL_ROPE
        return super().in_current_names(fields | {"rope_parameters": rope})

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        model, rope = super().build(weights, cache), self.rope_parameters
        trained, beta = rope.original_max_position_embeddings, rope.llama_4_scaling_beta
        if not beta or cache.config.max_length <= trained:
            return model
        laps = torch.arange(cache.config.max_length, device="cpu")[:, None] // trained
        scales = (1 + beta * laps.float().log1p()).to(weights.device)
        q_width = self.heads(weights)[0].held * self.head_width

        def scale_queries(qkv: Tensor, batch: Batch) -> Tensor:
            qkv[:, :q_width].mul_(scales.index_select(0, batch.positions))
            return qkv

        for layer in model.layers:
            assert isinstance(layer, DecoderLayer) and isinstance(layer.attention, SelfAttention)
            layer.attention = AdjustedAttention(layer.attention, scale_queries)
        return model
