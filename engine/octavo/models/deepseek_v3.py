"""DeepSeek-V3, whose cache holds one latent row a token, and V3.2, which reads only some rows."""

from collections.abc import Callable
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import DecoderLayer
from octavo.layers.indexer import Indexer, IndexerSize, IndexerSizes
from octavo.layers.latent_attention import LatentAttention
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.norms import layer_norm, rms_norm
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Count, Fields, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.deepseek import DeepSeek, deepseek_moe, sigmoid_routing
from octavo_kernels import (
    MAX_KEY_ONLY,
    MAX_VALUE_DIM,
    Norm,
    PagedRows,
    Routing,
    apply_rope,
    grouped_linear,
    normalize,
    sparse_latent_attention,
    yarn_magnitude,
)

_INNER_EPS = 1e-6  # The norms inside attention ignore rms_norm_eps.
_Parts = tuple[Tensor, Tensor, Tensor, Tensor]  # q_latent, q_rope, latent, k_rope


class DeepSeekV3(DeepSeek, kw_only=True):
    only: ClassVar[Fields] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }

    max_position_embeddings: Size = 4096
    intermediate_size: Size = 18432
    first_k_dense_replace: Count = 3
    mlp_layer_types: list[str] | None = None
    n_shared_experts: Size = 1
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    num_nextn_predict_layers: Count | None = 1
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Annotated[int, Meta(gt=0, le=MAX_VALUE_DIM)] = 512
    qk_rope_head_dim: Annotated[int, Meta(gt=0, le=MAX_KEY_ONLY)] = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    @property
    def routing(self) -> Routing:
        return sigmoid_routing(self)

    @property
    def attention_scale(self) -> float:
        scale, rope = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5, self.rope_parameters
        if rope.rope_type == "default" or not rope.mscale_all_dim:
            return scale
        return scale * yarn_magnitude(rope.factor, rope.mscale_all_dim) ** 2

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] != "sparse"
        return layer < self.first_k_dense_replace

    def attention(
        self, weights: Weights, cache: CacheRegistry, name: str, cos_sin_cache: Tensor, layer: int
    ) -> "MLA":
        return MLA(self, weights, cache, name, cos_sin_cache)

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        count = self.num_hidden_layers
        weights.rename(r"^model\.blocks\.", "model.layers.")  # as transformers saves Kimi K2.5
        self.skip_mtp_layers(weights, self.num_nextn_predict_layers or 1)
        embedding, head = self.vocabulary(weights, "model.embed_tokens", "lm_head")
        cos_sin_cache = build_cos_sin_cache(self.rope_parameters, self.qk_rope_head_dim, cache)
        layers = [
            self.decoder_layer(weights, cache, cos_sin_cache, index) for index in range(count)
        ]
        final_norm = rms_norm(weights, "model.norm", self.hidden_size, self.rms_norm_eps)
        return CausalModel(embedding, layers, final_norm, head)

    def decoder_layer(
        self, weights: Weights, cache: CacheRegistry, cos_sin_cache: Tensor, index: int
    ) -> DecoderLayer:
        name, width, eps = f"model.layers.{index}", self.hidden_size, self.rms_norm_eps
        return DecoderLayer(
            rms_norm(weights, f"{name}.input_layernorm", width, eps),
            self.attention(weights, cache, f"{name}.self_attn", cos_sin_cache, index),
            rms_norm(weights, f"{name}.post_attention_layernorm", width, eps),
            self.feed_forward(weights, f"{name}.mlp", index),
        )

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer):
            widths = self.hidden_size, self.intermediate_size
            return MLP.gated(weights, name, *widths, self.hidden_act)
        sizes, routing = self.expert_sizes, self.routing
        return deepseek_moe(weights, name, sizes, routing, self.n_shared_experts, self.hidden_act)


class DeepSeekV32(DeepSeekV3, kw_only=True):
    reads_positions: ClassVar = True
    interleaves_indexer: ClassVar[bool] = False  # how the indexer's RoPE pairs its channels
    only: ClassVar = DeepSeekV3.only | {"rope_interleave": (True,)}

    max_position_embeddings: Size = 163840
    q_lora_rank: Size = 1536
    index_n_heads: IndexerSize = 64
    index_head_dim: IndexerSize = 128
    index_topk: Size = 2048

    def attention(
        self, weights: Weights, cache: CacheRegistry, name: str, cos_sin_cache: Tensor, layer: int
    ) -> "MLA":
        return SparseMLA(self, weights, cache, name, cos_sin_cache)


class MLA:
    """Keys and values are never formed: their projections move to the queries and the outputs."""

    def __init__(
        self,
        config: DeepSeekV3,
        weights: Weights,
        cache: CacheRegistry,
        name: str,
        cos_sin_cache: Tensor,
    ) -> None:
        width, bias = config.hidden_size, config.attention_bias
        heads = weights.shard.evenly(config.num_attention_heads)
        plain, rotated = self.head_parts = [config.qk_nope_head_dim, config.qk_rope_head_dim]
        latent, value_dim, q_rank = config.kv_lora_rank, config.v_head_dim, config.q_lora_rank
        self.down_parts = [q_rank or 0, latent, rotated]
        downs = {f"{name}.q_a_proj": q_rank} if q_rank else {}
        downs[f"{name}.kv_a_proj_with_mqa"] = latent + rotated
        self.down_proj = Linear.stacked(weights, width, downs, bias)
        self.q_norm = None
        if q_rank:
            self.q_norm = rms_norm(weights, f"{name}.q_a_layernorm", q_rank, _INNER_EPS)
        q_name, q_width = f"{name}.q_b_proj" if q_rank else f"{name}.q_proj", plain + rotated
        self.q_proj = Linear.named(weights, q_name, q_rank or width, heads * q_width, False)
        self.latent_norm = rms_norm(weights, f"{name}.kv_a_layernorm", latent, _INNER_EPS)

        def keys_then_values(stored: Tensor) -> Tensor:
            keys, values = stored.unflatten(0, (heads.held, -1)).split([plain, value_dim], 1)
            return torch.cat([keys.mT.flatten(), values.flatten()])

        shape = heads * (plain + value_dim), latent
        both = weights.declare(f"{name}.kv_b_proj.weight", *shape, convert=keys_then_values)
        keys, values = both.split([heads.held * plain, heads.held * value_dim])
        self.into_latent, self.out_of_latent = keys.view(-1, plain), values
        rotary, self.scale = Rotary(cos_sin_cache, config.rope_interleave), config.attention_scale
        self.attention = LatentAttention(cache, heads, latent, rotated, rotary, self.scale)
        self.o_proj = Linear.named(weights, f"{name}.o_proj", heads * value_dim, width, bias)

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor:
        x = normalize(x, norm)
        q_low, latent, k_rope = self.down_proj(x).split(self.down_parts, 1)
        q_low = normalize(q_low, self.q_norm) if self.q_norm else x
        q = self.q_proj(q_low).unflatten(1, (-1, sum(self.head_parts)))
        q_plain, q_rope = q.split(self.head_parts, 2)
        q_latent = grouped_linear(q_plain, self.into_latent).unflatten(1, (q.size(1), -1))
        parts = q_latent, q_rope, normalize(latent, self.latent_norm), k_rope
        attended = self.attend(x, q_low, parts, batch)
        return self.o_proj(grouped_linear(attended, self.out_of_latent), residual=residual)

    def attend(self, x: Tensor, q_low: Tensor, parts: _Parts, batch: Batch) -> Tensor:
        return self.attention(*parts, batch)


class RowChooser:
    """V3.2's indexer, with the keys that it scores."""

    def __init__(
        self,
        config: DeepSeekV32,
        weights: Weights,
        cache: CacheRegistry,
        name: str,
        cos_sin_cache: Tensor,
    ) -> None:
        width, key_dim = config.hidden_size, config.index_head_dim
        self.cos_sin_cache, self.interleaved = cos_sin_cache, config.interleaves_indexer
        self.key_proj = Linear.named(weights, f"{name}.wk", width, key_dim, False)
        self.key_norm = layer_norm(weights, f"{name}.k_norm", key_dim, _INNER_EPS)
        sizes = IndexerSizes(
            width, config.q_lora_rank, config.index_n_heads, key_dim, config.index_topk, ratio=1
        )
        self.indexer = Indexer(
            weights,
            cache,
            name,
            sizes,
            cos_sin_cache,
            rotates_tail=False,
            interleaved=self.interleaved,
        )

    def __call__(self, x: Tensor, q_low: Tensor, batch: Batch) -> Tensor:
        keys = normalize(self.key_proj(x), self.key_norm)
        apply_rope(
            keys[:, None],
            positions=batch.positions,
            angles=self.cos_sin_cache,
            adjacent=self.interleaved,
            in_place=True,
        )
        return self.indexer(x, q_low, keys, batch)


class SparseMLA(MLA):
    def __init__(
        self,
        config: DeepSeekV32,
        weights: Weights,
        cache: CacheRegistry,
        name: str,
        cos_sin_cache: Tensor,
        choose: Callable[[Tensor, Tensor, Batch], Tensor] | None = None,
    ) -> None:
        """Without `choose`, the layer has an indexer of its own."""
        super().__init__(config, weights, cache, name, cos_sin_cache)
        self.latent_dim = config.kv_lora_rank
        self.choose = choose or RowChooser(config, weights, cache, f"{name}.indexer", cos_sin_cache)
        self.pass_on: Callable[[Tensor], None] | None = None  # to a layer that reads the same rows

    def attend(self, x: Tensor, q_low: Tensor, parts: _Parts, batch: Batch) -> Tensor:
        chosen = self.choose(x, q_low, batch)
        if self.pass_on:
            self.pass_on(chosen)
        q, pages = self.attention.store(*parts, batch), self.attention.pages
        return sparse_latent_attention(
            q,
            batch.positions,
            PagedRows(pages.k_pool[:, :, 0], batch.block_tables[pages.table]),
            chosen,
            value_dim=self.latent_dim,
            scale=self.scale,
            sequences=batch.req_indexes,
        )
