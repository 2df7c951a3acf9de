"""Gemma 4: Gemma 3 with wider heads in its global layers, and options that differ by size.

The small ones give each layer an embedding of its own, and their last layers read earlier layers'
keys and values. The large ones use global keys as values, and one has experts beside each MLP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention, AttentionOptions
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import SandwichLayer, SelfAttention
from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear, activation_named
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.moe import MoE
from octavo.layers.norms import rms_norm
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Config, Count, Fields, Rope, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.gemma import Gemma, GemmaModel, ropes_by_layer_type
from octavo_kernels import Norm, Routing, add_branches, add_normalized, normalize


class HeadSizes(Struct, forbid_unknown_fields=True):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None


class Gemma4(Gemma, kw_only=True):
    has_several_ropes: ClassVar = True
    only: ClassVar = {"use_bidirectional_attention": (False, "vision"), "rope_scaling": ()}

    vocab_size: Size = 262144
    num_hidden_layers: Size = 30
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 512
    local_rope: Rope
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    sizes_by_layer: dict[int, HeadSizes] | None = None  # Newer files have this instead.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        global_rope = {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        }
        by_type = ropes_by_layer_type(fields) or {"full_attention": global_rope}
        if (by_layer := fields.get("per_layer_config")) is not None:
            by_layer = {int(layer): sizes for layer, sizes in by_layer.items()}
        return fields | {
            "rope_parameters": cls.rope_from(fields, by_type.get("full_attention")),
            "local_rope": cls.rope_from(fields, by_type.get("sliding_attention")),
            "sizes_by_layer": by_layer,
            "per_layer_config": None,
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block and self.expert_sizes is None:
            raise ValueError("enable_moe_block needs num_experts and the other expert sizes")
        kinds = [self.attention_kind(layer) for layer in range(self.num_hidden_layers)]
        first = self.first_sharing_layer
        latest = {kind[0]: kind for kind in kinds[:first]}
        if any(latest.get(kind[0]) != kind for kind in kinds[first:]):
            raise ValueError("num_kv_shared_layers leaves a layer with no keys to share")

    @property
    def first_sharing_layer(self) -> int:
        return max(self.num_hidden_layers - self.num_kv_shared_layers, 0)

    @property
    def expert_sizes(self) -> ExpertSizes | None:
        count, top_k, inner = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (self.enable_moe_block and count and top_k and inner):
            return None
        return ExpertSizes(count, top_k, self.hidden_size, inner)

    def usually_slides(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer != self.num_hidden_layers - 1

    def attention_kind(self, layer: int) -> tuple[bool, int, int]:
        """Whether it slides, how many KV heads it has, and how wide they are."""
        sizes = HeadSizes()
        if self.sizes_by_layer is not None:
            sizes = self.sizes_by_layer.get(layer, sizes)
        elif not self.slides(layer):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            sizes = HeadSizes(kv_heads, self.global_head_dim)
        kv_heads, head_dim = sizes.num_key_value_heads, sizes.head_dim
        return self.slides(layer), kv_heads or self.kv_heads, head_dim or self.head_width

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        embedding, head = self.vocabulary(weights, "model.embed_tokens", "lm_head")
        own_width, eps = self.hidden_size_per_layer_input, self.rms_norm_eps
        layers = []
        for layer, attention in enumerate(self.attentions(weights, cache)):
            name = f"model.layers.{layer}"
            mlp = self.feed_forward(weights, f"{name}.mlp", layer)
            plain, sizes = self.decoder_layer(weights, name, attention, mlp), self.expert_sizes
            sandwich = self.with_experts(weights, name, plain, sizes) if sizes else plain
            gate = None
            if own_width:
                widths = self.hidden_size, own_width
                gate = InputGate(weights, name, *widths, self.hidden_activation, eps)
            scale = weights.declare(f"{name}.layer_scalar", 1)
            layers.append(Gemma4Layer(sandwich, gate, scale))
        final_norm, cap = self.norm(weights, "model.norm"), self.final_logit_softcapping
        rows = self.vocab_size_per_layer_input
        inputs = LayerInputs(weights, self, rows, own_width, eps) if own_width else None
        return Gemma4Model(embedding, layers, final_norm, head, cap, inputs)

    def attentions(
        self, weights: Weights, cache: CacheRegistry, earlier: Sequence[Attention] = ()
    ) -> list[SelfAttention]:
        """`earlier` are another model's local and global layer, whose keys this one reads."""
        heads = weights.shard.evenly(self.num_attention_heads)
        width, bias = self.hidden_size, self.attention_bias
        rotaries: dict[tuple[bool, int], Rotary] = {}
        latest = dict(zip((True, False), earlier, strict=False))
        attentions: list[SelfAttention] = []
        for layer in range(self.num_hidden_layers):
            name = f"model.layers.{layer}.self_attn"
            slides, num_kv_heads, head_dim = self.attention_kind(layer)
            kv_heads = weights.shard.key_heads(num_kv_heads)
            if (slides, head_dim) not in rotaries:
                rope = self.local_rope if slides else self.rope_parameters
                rotaries[slides, head_dim] = Rotary(build_cos_sin_cache(rope, head_dim, cache))
            widths = {f"{name}.q_proj": heads * head_dim}
            q_norm = self.norm(weights, f"{name}.q_norm", head_dim)
            options = AttentionOptions(window=self.window(layer), scale=1.0, q_norm=q_norm)
            shares_kv_with = None
            if layer >= self.first_sharing_layer:
                weights.skip(f"{name}.k_", f"{name}.v_")  # Checkpoints hold these unused.
                shares_kv_with = latest[slides]
            else:
                keys_are_values = self.attention_k_eq_v and not slides
                for part in "k" if keys_are_values else "kv":
                    widths[f"{name}.{part}_proj"] = kv_heads * head_dim
                options = replace(
                    options,
                    k_norm=self.norm(weights, f"{name}.k_norm", head_dim),
                    v_norm=Norm(weights.empty(head_dim).fill_(1), self.rms_norm_eps),
                    kv_scales=weights.kv_scales(name),
                    keys_are_values=keys_are_values,
                )
            rotary = rotaries[slides, head_dim]
            attend = Attention(cache, heads, kv_heads, head_dim, rotary, options, shares_kv_with)
            latest[slides] = attend
            qkv = Linear.stacked(weights, width, widths, bias)
            out = Linear.named(weights, f"{name}.o_proj", heads * head_dim, width, bias)
            attentions.append(SelfAttention(qkv, attend, out))
        return attentions

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        doubled = self.use_double_wide_mlp and layer >= self.first_sharing_layer
        inner = self.intermediate_size * (2 if doubled else 1)
        return MLP.gated(weights, name, self.hidden_size, inner, self.hidden_activation)

    def with_experts(
        self, weights: Weights, name: str, plain: SandwichLayer, sizes: ExpertSizes
    ) -> SandwichLayer:
        count, top_k, width, _ = sizes
        activation = activation_named(self.hidden_activation)
        gain = weights.declare(
            f"{name}.router.scale", width, dtype=torch.float32, convert=lambda w: w * width**-0.5
        )
        scales = weights.declare(f"{name}.router.per_expert_scale", count, dtype=torch.float32)
        moe = MoE(
            Linear.named(weights, f"{name}.router.proj", width, count, bias=False),
            Routing(top_k, expert_scales=scales),
            Experts.named(weights, f"{name}.experts", sizes, activation),
        )
        return LayerWithExperts(
            **vars(plain),
            after_mlp=self.norm(weights, f"{name}.post_feedforward_layernorm_1"),
            before_router=Norm(gain, self.rms_norm_eps),
            before_experts=self.norm(weights, f"{name}.pre_feedforward_layernorm_2"),
            moe=moe,
            after_experts=self.norm(weights, f"{name}.post_feedforward_layernorm_2"),
        )


class Gemma4Unified(Gemma4, kw_only=True):
    only: ClassVar = Gemma4.only | {
        "hidden_size_per_layer_input": (0,),
        "enable_moe_block": (False,),
    }

    max_position_embeddings: Size = 262144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: Count | None = 0


@dataclass
class LayerWithExperts(SandwichLayer):
    """It has experts beside its MLP, and each of the two has a norm after it."""

    after_mlp: Norm
    before_router: Norm
    before_experts: Norm
    moe: MoE
    after_experts: Norm

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor | None = None) -> None:
        self.attend(hidden, batch)
        before, after = self.mlp_norms
        # In this order, the small kernels run while a projection after them fetches its weights.
        chosen = self.moe.choose(hidden, self.before_router)
        dense = self.mlp(hidden, norm=before)
        routed = self.moe.experts(hidden, *chosen, norm=self.before_experts)
        add_branches((dense, self.after_mlp), (routed, self.after_experts), after, hidden, scale)


class LayerInputs:
    """Per-layer embeddings: a small embedding of the token plus a projection of the main one."""

    def __init__(self, weights: Weights, config: Config, rows: int, width: int, eps: float) -> None:
        self.width, total = width, config.num_hidden_layers * width
        self.embedding = weights.declare("model.embed_tokens_per_layer.weight", rows, total)
        name = "model.per_layer_model_projection"
        self.projection = Linear.named(weights, name, config.hidden_size, total, bias=False)
        eps *= config.hidden_size  # This equals dividing the projection by sqrt(hidden_size).
        self.norm = rms_norm(weights, "model.per_layer_projection_norm", width, eps)

    def __call__(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """Return a tensor [tokens, width] for each layer."""
        inputs = normalize(self.projection(hidden).view(-1, self.width), self.norm)
        embedded = self.embedding.index_select(0, batch.input_ids).view(-1, self.width)
        inputs.add_(embedded, alpha=self.width**0.5).mul_(0.5**0.5)
        return inputs.view(len(hidden), -1, self.width).unbind(1)


class InputGate:
    """A third part of a layer, in which the hidden states gate the layer's own input."""

    def __init__(
        self, weights: Weights, name: str, width: int, inner: int, hidden_act: str, eps: float
    ) -> None:
        self.gate = Linear.named(weights, f"{name}.per_layer_input_gate", width, inner, bias=False)
        self.activation = activation_named(hidden_act)
        self.out = Linear.named(weights, f"{name}.per_layer_projection", inner, width, bias=False)
        self.norm = rms_norm(weights, f"{name}.post_per_layer_input_norm", width, eps)

    def __call__(self, hidden: Tensor, own_input: Tensor, scale: Tensor) -> None:
        gated = self.gate(hidden, activation=self.activation).mul_(own_input)
        add_normalized(self.out(gated), self.norm, hidden, scale)


@dataclass
class Gemma4Layer:
    sandwich: SandwichLayer
    input_gate: InputGate | None
    scale: Tensor

    def __call__(self, hidden: Tensor, batch: Batch, own_input: Tensor) -> None:
        if self.input_gate is None:
            self.sandwich(hidden, batch, self.scale)
        else:
            self.sandwich(hidden, batch)
            self.input_gate(hidden, own_input, self.scale)


@dataclass
class Gemma4Model(GemmaModel):
    layer_inputs: LayerInputs | None

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        self.embed(batch, hidden)
        if batch.images:
            batch.images.embed(hidden)
        inputs = self.layer_inputs(hidden, batch) if self.layer_inputs else repeat(None)
        for layer, own_input in zip(self.layers, inputs, strict=False):
            layer(hidden, batch, own_input)
