"""Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth. Dense, or with experts.

For text, the three axes of its multimodal RoPE hold one position, which makes it plain RoPE.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import Mixer, SelfAttention
from octavo.layers.delta_net import DeltaSizes, GatedDeltaNet
from octavo.layers.experts import ExpertSizes
from octavo.layers.linear import Linear, by_part
from octavo.layers.mlp import FeedForward
from octavo.layers.moe import with_shared_expert
from octavo.layers.norms import offset_rms_norm
from octavo.layers.rotary import Rotary
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.llama import Llama
from octavo_kernels import Norm, Routing, sigmoid_gate


class Qwen35(Llama, kw_only=True):
    has_qk_norm: ClassVar = True
    has_partial_rotary: ClassVar = True
    stores_by_key_head: ClassVar[bool] = False  # See `GatedDeltaNet`.
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}
    only: ClassVar = {"hidden_act": ("silu", "swish"), "attn_output_gate": (True,)}

    vocab_size: Size = 248320
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    def mixer(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Mixer:
        if self.attends(layer):
            plain = self.attention(weights, f"{name}.self_attn", cache, layer, rotary)
            return GatedAttention(plain, gate_width=plain.out.weight.shape[1])
        sizes = DeltaSizes(
            self.hidden_size,
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )
        name, eps = f"{name}.linear_attn", self.rms_norm_eps
        return GatedDeltaNet(weights, name, cache, sizes, eps, self.stores_by_key_head)

    def qkv(self, weights: Weights, name: str) -> Linear:
        """Its outputs are [gate | Q | K | V], where q_proj stores [head][query, gate]."""
        heads, kv_heads = self.heads(weights)
        counts = {"q": heads * 2, "k": kv_heads, "v": kv_heads}
        widths = {f"{name}.{part}_proj": count * self.head_width for part, count in counts.items()}
        apart = by_part(heads.held, 2)
        reorder = {f"{name}.q_proj": lambda rows: apart(rows).roll(len(rows) // 2, 0)}
        return Linear.stacked(weights, self.hidden_size, widths, self.attention_bias, reorder)

    def norm(self, weights: Weights, name: str, width: int = 0) -> Norm:
        return offset_rms_norm(weights, name, width or self.hidden_size, self.rms_norm_eps)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_covers_layers("layer_types", self.layer_types)


class Qwen35Moe(Qwen35, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok)

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.num_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.moe_intermediate_size)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count, _, width, _ = sizes = self.expert_sizes
        outputs = {f"{name}.gate": count, f"{name}.shared_expert_gate": 1}
        return with_shared_expert(
            weights,
            Linear.stacked(weights, width, outputs, bias=False),
            self.routing,
            f"{name}.experts",
            sizes,
            f"{name}.shared_expert",
            self.shared_expert_intermediate_size,
            self.hidden_act,
            gated=True,
        )


@dataclass
class GatedAttention:
    plain: SelfAttention
    gate_width: int

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor:
        gate, qkv = self.plain.qkv(x, norm=norm).tensor_split([self.gate_width], 1)
        return self.plain.out(sigmoid_gate(self.plain.attend(qkv, batch), gate), residual=residual)

    def store(self, x: Tensor, batch: Batch, norm: Norm) -> None:
        self.plain.attend.store(self.plain.qkv(x, norm=norm)[:, self.gate_width :], batch)
