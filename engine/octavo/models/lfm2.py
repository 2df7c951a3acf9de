"""LFM2 and LFM2.5: a Qwen3 in which most layers have a short convolution in place of attention."""

from typing import ClassVar, Literal

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.decoder_layer import Mixer
from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.gated_convolution import GatedConvolution
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.moe import MoE, biased_router
from octavo.layers.rotary import Rotary
from octavo.loading.config import Count, Positive, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.llama import Llama
from octavo_kernels import Routing

_LayerTypes = list[Literal["full_attention", "conv"]]
_LLAMA_NAMES = {
    r"\.embedding_norm\.": ".norm.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.feed_forward\.": ".mlp.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
}


class _Hybrid(Llama, kw_only=True):
    has_qk_norm: ClassVar = True
    rope_defaults: ClassVar = {"rope_theta": 1e6}
    other_names: ClassVar = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}
    only: ClassVar = {"conv_bias": (False,), "attention_bias": (False,)}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    tie_word_embeddings: bool = True
    rms_norm_eps: float = 1e-5
    conv_L_cache: Size = 3
    layer_types: _LayerTypes | None = None

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    def attends(self, layer: int) -> bool:
        return self.layer_types is None or self.layer_types[layer] == "full_attention"

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        for pattern, replacement in _LLAMA_NAMES.items():
            weights.rename(pattern, replacement)
        return super().build(weights, cache)

    def mixer(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Mixer:
        if self.attends(layer):
            return super().mixer(weights, name, cache, layer, rotary)
        return GatedConvolution(weights, f"{name}.conv", cache, self.hidden_size, self.conv_L_cache)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.mlp_width
        return MLP.gated(weights, name, *sizes, "silu", parts=("w1", "w3", "w2"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_covers_layers("layer_types", self.layer_types)


class Lfm2(_Hybrid, kw_only=True):
    other_names: ClassVar = _Hybrid.other_names | {"block_ff_dim": "intermediate_size"}

    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None  # Older files have this in place of `layer_types`.

    def attends(self, layer: int) -> bool:
        if self.layer_types is None and self.full_attn_idxs is not None:
            return layer in self.full_attn_idxs
        return super().attends(layer)

    @property
    def mlp_width(self) -> int:
        """The stated size may be that of an MLP without a gate, of as many weights."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, multiple = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // multiple) * multiple


class Lfm2Moe(_Hybrid, kw_only=True):
    layer_types: _LayerTypes
    num_dense_layers: Count = 2
    moe_intermediate_size: Size = 1792
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.num_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.moe_intermediate_size)

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        weights.rename(r"\.expert_bias$", ".gate.e_score_correction_bias")
        return super().build(weights, cache)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if layer < self.num_dense_layers:
            return super().feed_forward(weights, name, layer)
        count, top_k, width, _ = sizes = self.expert_sizes
        routing = Routing(top_k, "sigmoid", self.norm_topk_prob, self.routed_scaling_factor)
        if self.use_expert_bias:
            router, routing = biased_router(weights, f"{name}.gate", sizes, routing)
        else:
            router = Linear.named(weights, f"{name}.gate", width, count, False)
        return MoE(router, routing, Experts.named(weights, f"{name}.experts", sizes))
