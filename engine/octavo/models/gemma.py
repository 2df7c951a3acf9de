"""Gemma 2 and 3: a norm on each side of attention and the MLP, local and global layers.

Gemma 2 caps its logits softly. Gemma 3 norms queries and keys instead, and has two RoPEs.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import AttentionOptions
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import Mixer, SandwichLayer
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.norms import offset_rms_norm
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Fields, Positive, Rope, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.windowed import Windowed
from octavo_kernels import Norm


@dataclass
class GemmaModel(CausalModel):
    logit_cap: float | None

    def __post_init__(self) -> None:
        # Gemma was trained with this scale rounded to the activations' dtype.
        scale = torch.tensor(self.embedding.size(1) ** 0.5, dtype=self.embedding.dtype)
        self._embedding_scale = scale.item()

    def embed(self, batch: Batch, hidden: Tensor) -> None:
        super().embed(batch, hidden)
        hidden *= self._embedding_scale

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Gemma(Windowed, kw_only=True):
    """What the generations share."""

    fits_float16: ClassVar = False
    only: ClassVar[Fields] = {"use_bidirectional_attention": (False,)}

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        plain = super().build(weights, cache)
        return GemmaModel(**vars(plain), logit_cap=self.final_logit_softcapping)

    def decoder_layer(
        self, weights: Weights, name: str, attention: Mixer, mlp: FeedForward
    ) -> SandwichLayer:
        parts = "input", "post_attention", "pre_feedforward", "post_feedforward"
        a, b, c, d = (self.norm(weights, f"{name}.{part}_layernorm") for part in parts)
        return SandwichLayer((a, b), attention, (c, d), mlp)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return MLP.gated(weights, name, *sizes, self.hidden_activation)


class Gemma2(Gemma, kw_only=True):
    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def usually_slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention_options(self, weights: Weights, name: str, layer: int) -> AttentionOptions:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping or 0.0
        return replace(super().attention_options(weights, name, layer), scale=scale, soft_cap=cap)

    def norm(self, weights: Weights, name: str, width: int = 0) -> Norm:
        return offset_rms_norm(weights, name, width or self.hidden_size, self.rms_norm_eps)


class Gemma3(Gemma2, kw_only=True):
    has_qk_norm: ClassVar = True
    has_several_ropes: ClassVar = True
    only: ClassVar = Gemma.only | {"attn_logit_softcapping": ()}
    lengthening_ropes: ClassVar = ("yarn",)  # The stated length includes a linear factor.

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6
    local_rope: Rope

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        by_type = ropes_by_layer_type(fields)
        global_rope = {"rope_theta": fields.get("rope_theta") or 1e6}, by_type.get("full_attention")
        local_rope = (
            {"rope_theta": fields.get("rope_local_base_freq")},
            by_type.get("sliding_attention"),
        )
        return fields | {
            "rope_parameters": cls.rope_from(fields, *global_rope, fields.get("rope_scaling")),
            "local_rope": cls.rope_from(fields, *local_rope),
        }

    def usually_slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rotaries(self, cache: CacheRegistry) -> list[Rotary]:
        local_rotary = Rotary(build_cos_sin_cache(self.local_rope, self.head_width, cache))
        return [
            local_rotary if self.slides(layer) else rotary
            for layer, rotary in enumerate(super().rotaries(cache))
        ]


def ropes_by_layer_type(fields: Fields) -> Fields:
    by_type: Fields = fields.get("rope_parameters") or {}
    if unknown := by_type.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError(f"rope_parameters must be by layer type, but has {min(unknown)}")
    return by_type
