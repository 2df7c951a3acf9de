"""K2-Horizon and Jais 3: Qwen3-MoE's layout, with norms by group and a gate on attention.

With a mixture of values (MoVA), a layer that has experts also routes its value projection. What it
caches is still one value for each token and head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention
from octavo.layers.batch import Batch
from octavo.layers.experts import Experts, stack_projections
from octavo.layers.linear import Linear, activation_named
from octavo.layers.mlp import MLP
from octavo.layers.moe import MoE, RoutedProjection, SharedExpertMoE, with_shared_expert
from octavo.layers.norms import GroupedRMSNorm
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Count, Positive, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.qwen3_moe import Qwen3Moe
from octavo_kernels import Norm, Routing, normalize

_GATES: dict[str | None, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "softplus": partial(F.softplus, beta=math.log(2)),  # It is 1 at 0.
}


class K2Horizon(Qwen3Moe, kw_only=True):
    """The names and defaults are those of the configuration class in the checkpoints."""

    has_qk_norm: ClassVar = False
    only: ClassVar = {"query_key_norm": (False,), "attention_bias": (False,)}

    head_dim: Size | None = 128
    rope_head_dim: Size | None = None
    layernorm_num_groups: Size = 1
    attention_gate_func: Literal["silu", "softplus"] | None = None
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    num_shared_experts: Count = 0
    mova_num_experts: Count = 0
    mova_num_experts_per_tok: Count = 0
    moe_gate_bias: bool = False
    router_score_func: Literal["softmax", "sigmoid"] = "softmax"
    router_scaling_factor: Positive | None = 1.0

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        model = super().build(weights, cache)
        if isinstance(grouped := self.grouped(model.final_norm), Norm):
            return model
        return _GroupedModel(model.embedding, model.layers, model.final_norm, model.head, grouped)

    def layer_at(
        self, weights: Weights, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Callable[..., None]:
        name = f"model.layers.{layer}"
        return _Layer(
            self.grouped(self.norm(weights, f"{name}.input_layernorm")),
            self.gated_attention(weights, f"{name}.self_attn", cache, layer, rotary),
            self.grouped(self.norm(weights, f"{name}.post_attention_layernorm")),
            self.feed_forward(weights, f"{name}.mlp", layer),
        )

    def grouped(self, norm: Norm) -> Norm | GroupedRMSNorm:
        groups = self.layernorm_num_groups
        return norm if groups == 1 else GroupedRMSNorm(norm, groups)

    def rotaries(self, cache: CacheRegistry) -> list[Rotary]:
        """Pairs span the whole head. Those past `rope_head_dim` get the angle 0."""
        if (rotated := self.rope_head_dim or self.head_width) == self.head_width:
            return super().rotaries(cache)
        turning = build_cos_sin_cache(self.rope_parameters, rotated, cache)
        table = turning.new_zeros(len(turning), 2, self.head_width // 2)
        table[:, 0] = 1
        table[..., : rotated // 2] = turning.unflatten(1, (2, -1))
        return [Rotary(table.flatten(1))] * self.num_hidden_layers

    def gated_attention(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> "_GatedAttention":
        (heads, kv_heads), head_dim, width = self.heads(weights), self.head_width, self.hidden_size
        counts, values = {"q": heads, "k": kv_heads}, None
        if (count := self.mova_num_experts) and not self.is_dense(layer):
            top_k = self.mova_num_experts_per_tok
            values = RoutedProjection(
                *self.router(weights, f"{name}.v_router", count, top_k, renormalize=top_k > 1),
                stack_projections(weights, f"{name}.v_experts", count, kv_heads * head_dim, width),
            )
        else:
            counts["v"] = kv_heads
        if gate := _GATES.get(self.attention_gate_func):
            counts = {"gate": heads} | counts
        widths = {f"{name}.{part}_proj": count * head_dim for part, count in counts.items()}
        options = self.attention_options(weights, name, layer)
        return _GatedAttention(
            Linear.stacked(weights, width, widths, bias=False),
            values,
            Attention(cache, heads, kv_heads, head_dim, rotary, options),
            gate,
            heads.held * head_dim if gate else 0,
            Linear.named(weights, f"{name}.o_proj", heads * head_dim, width, bias=False),
        )

    def feed_forward(self, weights: Weights, name: str, layer: int) -> MLP | MoE | SharedExpertMoE:
        act = self.hidden_act
        if self.is_dense(layer) or (sizes := self.expert_sizes) is None:
            return MLP.gated(weights, name, self.hidden_size, self.intermediate_size, act)
        count, top_k, _, inner = sizes
        router = self.router(weights, f"{name}.gate", count, top_k, self.norm_topk_prob)
        experts, shared = f"{name}.experts", f"{name}.shared_experts"
        if shared_inner := inner * self.num_shared_experts:
            return with_shared_expert(weights, *router, experts, sizes, shared, shared_inner, act)
        return MoE(*router, Experts.named(weights, experts, sizes, activation_named(act)))

    def router(
        self, weights: Weights, name: str, count: int, top_k: int, renormalize: bool
    ) -> tuple[Linear, Routing]:
        """Its bias is stored as a projection's, but counts only in the choice."""
        bias, scale = None, self.router_scaling_factor or 1.0
        if self.moe_gate_bias:
            bias = weights.declare(f"{name}.bias", count, dtype=torch.float32)
        routing = Routing(top_k, self.router_score_func, renormalize, scale, bias)
        return Linear.named(weights, name, self.hidden_size, count, bias=False), routing

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % self.layernorm_num_groups:
            raise ValueError("layernorm_num_groups does not divide hidden_size")
        if self.expert_sizes and not self.moe_intermediate_size:
            raise ValueError("moe_intermediate_size is 0, though some layers have experts")
        rotated = self.rope_head_dim or self.head_width
        if rotated > self.head_width:
            raise ValueError("rope_head_dim is more than head_dim")
        if rotated < self.head_width and self.rope_parameters.rope_type != "default":
            raise ValueError("RoPE cannot be scaled where rope_head_dim is less than head_dim")


@dataclass
class _GatedAttention:
    projection: Linear  # Its outputs are [gate | Q | K | V], less a gate or V that it lacks.
    values: RoutedProjection | None
    attend: Attention
    gate: Callable[[Tensor], Tensor] | None
    gate_width: int
    out: Linear

    def __call__(self, x: Tensor, batch: Batch, *, norm: Norm | None, residual: Tensor) -> None:
        if self.values and norm:
            x, norm = normalize(x, norm), None
        gates, qkv = self.projection(x, norm=norm).tensor_split([self.gate_width], 1)
        if self.values:
            qkv = torch.cat([qkv, self.values(x)], 1)
        attended = self.attend(qkv, batch)
        self.out(attended.mul_(self.gate(gates)) if self.gate else attended, residual=residual)


@dataclass
class _Layer:
    attention_norm: Norm | GroupedRMSNorm
    attention: _GatedAttention
    mlp_norm: Norm | GroupedRMSNorm
    mlp: MLP | MoE | SharedExpertMoE

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        x, norm = _input_of(hidden, self.attention_norm)
        self.attention(x, batch, norm=norm, residual=hidden)
        x, norm = _input_of(hidden, self.mlp_norm)
        self.mlp(x, norm=norm, residual=hidden)


def _input_of(hidden: Tensor, norm: Norm | GroupedRMSNorm) -> tuple[Tensor, Norm | None]:
    """A plain norm is left for the projection to fuse."""
    return (hidden, norm) if isinstance(norm, Norm) else (norm(hidden), None)


@dataclass
class _GroupedModel(CausalModel):
    grouped_norm: GroupedRMSNorm  # It has the weight of `final_norm`.

    def normalized(self, hidden: Tensor) -> Tensor:
        return self.grouped_norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.normalized(hidden), None)
