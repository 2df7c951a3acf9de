"""HunyuanOCR's text model: a Llama that norms each head of Q and K after RoPE."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import AttentionOptions
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import AdjustedAttention, Mixer
from octavo.layers.rotary import Rotary
from octavo.loading.config import Fields
from octavo.loading.weights import Weights
from octavo.models.llama import Llama
from octavo_kernels import apply_rope


class HunyuanVl(Llama, kw_only=True):
    other_names: ClassVar = {"attention_head_dim": "head_dim"}
    only: ClassVar = {"use_qk_norm": (True,), "use_cla": (False,)}

    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True

    @classmethod
    def rope_from(cls, fields: Fields, *sources: Fields | None) -> Fields:
        rope = super().rope_from(fields, *sources)
        if rope.get("rope_type") not in ("xdrope", "dynamic") or not rope.get("alpha"):
            return rope
        # NTK scaling by a fixed alpha is plain RoPE with a larger base.
        width = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
        theta = rope.get("rope_theta", 10000.0) * rope["alpha"] ** (width / (width - 2))
        return rope | {"rope_type": "default", "rope_theta": theta}

    def mixer(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Mixer:
        # The fused op norms before it rotates, so here it is left only the norms.
        plain = self.attention(weights, f"{name}.self_attn", cache, layer, None)
        heads, kv_heads = self.heads(weights)
        rotate = _Rotate(rotary.cos_sin_cache, heads.held + kv_heads.held, self.head_width)
        return AdjustedAttention(plain, rotate)

    def attention_options(self, weights: Weights, name: str, layer: int) -> AttentionOptions:
        return replace(
            super().attention_options(weights, name, layer),
            q_norm=self.norm(weights, f"{name}.query_layernorm", self.head_width),
            k_norm=self.norm(weights, f"{name}.key_layernorm", self.head_width),
        )


@dataclass
class _Rotate:
    cos_sin_cache: Tensor
    num_heads: int  # of Q and K together
    head_dim: int

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        positions, angles = batch.positions, self.cos_sin_cache
        if batch.images:
            positions, angles = batch.images.rotation(positions, angles)
        qk = qkv.unflatten(1, (-1, self.head_dim))[:, : self.num_heads]
        apply_rope(qk, positions=positions, angles=angles, in_place=True)
        return qkv
