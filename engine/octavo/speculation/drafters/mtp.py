"""Multi-token prediction: one more layer that a checkpoint ships for drafting.

    hidden = final_norm(layer(projection([RMSNorm(embedding), RMSNorm(hidden)])))

The embedding and the head are the target's, and so is the first hidden state, after its norm.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import DecoderLayer, SandwichLayer
from octavo.layers.linear import Linear
from octavo.layers.lm_head import LMHead
from octavo.layers.norms import rms_norm
from octavo.layers.rotary import build_cos_sin_cache
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family
from octavo.models.deepseek_v3 import DeepSeekV3
from octavo.models.deepseek_v4 import DeepSeekV4, DeepSeekV4Layer
from octavo.models.glm4_moe import Glm4Moe
from octavo.models.glm4v import GlmOcr
from octavo.models.qwen3_5 import GatedAttention, Qwen35
from octavo.speculation.drafters.base import Drafter
from octavo_kernels import Norm, gather_streams, normalize


class Head(Drafter):
    target: CausalModel
    lm_head: LMHead

    def attach(self, target: CausalModel, weights: Weights) -> None:
        """A head is first built without a target, to size it."""
        self.target, self.lm_head = target, target.head.for_drafts(weights)


@dataclass
class _OneStream(Head):
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    layer: Callable[[Tensor, Batch], object]
    fill_cache: Callable[[Tensor, Batch], object]  # as much of the layer as that takes
    final_norm: Norm
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self.width = len(self.final_norm.weight)

    def follow(self, batch: Batch, states: Tensor) -> Tensor:
        hidden = normalize(states, self.target.final_norm)
        self.fill_cache(self._project(batch, hidden), batch)
        return hidden

    def step(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        self.layer(hidden := self._project(batch, hidden), batch)
        hidden = normalize(hidden, self.final_norm)
        return hidden, self.lm_head(hidden, None)

    def _project(self, batch: Batch, hidden: Tensor) -> Tensor:
        embedded = self.target.embedding.index_select(0, batch.input_ids)
        parts = normalize(embedded, self.embedding_norm), normalize(hidden, self.hidden_norm)
        return self.projection(torch.cat(parts, 1))


class _SeveralStreams(Head):
    """DeepSeek-V4's reads the target's residual streams, and adds the embedding to each."""

    def __init__(self, family: DeepSeekV4, weights: Weights, cache: CacheRegistry) -> None:
        name, width, eps = "mtp.0", family.hidden_size, family.rms_norm_eps
        self.layer_ids = [family.num_hidden_layers]
        self.width = self.tapped_width = family.hc_mult * width
        self.embedding_norm = rms_norm(weights, f"{name}.enorm", width, eps)
        self.hidden_norm = rms_norm(weights, f"{name}.hnorm", width, eps)
        self.embedding_proj = Linear.named(weights, f"{name}.e_proj", width, width, False)
        self.hidden_proj = Linear.named(weights, f"{name}.h_proj", width, width, False)
        rope = family.sliding_rope
        rotated = int(family.head_dim * rope.partial_rotary_factor)
        one_layer = replace(
            family, num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"]
        )
        cos_sin_cache = build_cos_sin_cache(rope, rotated, cache)
        self.layer = DeepSeekV4Layer(one_layer, weights, cache, cos_sin_cache, 0, name)
        self.last_connection = family.hyper_connection(weights, f"{name}.hc_head", mixes=False)
        self.final_norm = rms_norm(weights, f"{name}.norm", width, eps)

    def follow(self, batch: Batch, states: Tensor) -> Tensor:
        x, _ = gather_streams(self._project(batch, states), self.layer.attention_connection)
        self.layer.attention(normalize(x, self.layer.attention_norm), batch)
        return states

    def step(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        streams = self.layer(self._project(batch, hidden), batch)
        gathered, _ = gather_streams(streams, self.last_connection)
        return streams.flatten(1), self.lm_head(gathered, self.final_norm)

    def _project(self, batch: Batch, hidden: Tensor) -> Tensor:
        embedded = self.target.embedding.index_select(0, batch.input_ids)
        streams = self.hidden_proj(hidden.view(-1, embedded.size(1)), norm=self.hidden_norm)
        shared = self.embedding_proj(embedded, norm=self.embedding_norm)
        return streams.unflatten(0, (len(hidden), -1)) + shared[:, None]


def _of_qwen(family: Qwen35, weights: Weights, cache: CacheRegistry) -> Head:
    family = replace(family, num_hidden_layers=1, layer_types=["full_attention"])
    name, width = "mtp.layers.0", family.hidden_size
    attention = family.mixer(weights, name, cache, 0, *family.rotaries(cache))
    mlp = family.feed_forward(weights, f"{name}.mlp", 0)
    layer = family.decoder_layer(weights, name, attention, mlp)
    assert isinstance(attention, GatedAttention) and isinstance(layer, DecoderLayer)
    return _OneStream(
        family.norm(weights, "mtp.pre_fc_norm_embedding"),
        family.norm(weights, "mtp.pre_fc_norm_hidden"),
        Linear.named(weights, "mtp.fc", 2 * width, width, bias=False),
        layer,
        partial(attention.store, norm=layer.attention_norm),
        family.norm(weights, "mtp.norm"),
    )


def _of_deepseek(family: DeepSeekV3, weights: Weights, cache: CacheRegistry) -> Head:
    cos_sin_cache = build_cos_sin_cache(family.rope_parameters, family.qk_rope_head_dim, cache)
    layer = family.decoder_layer(weights, cache, cos_sin_cache, family.num_hidden_layers)
    return _after_last_layer(family, weights, layer, layer.attention)


def _of_glm(family: Glm4Moe | GlmOcr, weights: Weights, cache: CacheRegistry) -> Head:
    index = family.num_hidden_layers
    name, rotary = f"model.layers.{index}", family.rotaries(cache)[0]
    attention = family.attention(weights, f"{name}.self_attn", cache, index, rotary)
    mlp = family.feed_forward(weights, f"{name}.mlp", index)
    layer = family.decoder_layer(weights, name, attention, mlp)
    assert isinstance(layer, DecoderLayer | SandwichLayer)
    return _after_last_layer(family, weights, layer, attention.store)


def _after_last_layer(
    family: DeepSeekV3 | Glm4Moe | GlmOcr,
    weights: Weights,
    layer: DecoderLayer | SandwichLayer,
    store: Callable[..., object],
) -> Head:
    """A head that is stored as one more layer. `store` is what fills that layer's cache."""
    name = f"model.layers.{family.num_hidden_layers}"
    width, eps = family.hidden_size, family.rms_norm_eps
    norm = layer.attention_norm if isinstance(layer, DecoderLayer) else layer.attention_norms[0]
    return _OneStream(
        rms_norm(weights, f"{name}.enorm", width, eps),
        rms_norm(weights, f"{name}.hnorm", width, eps),
        Linear.named(weights, f"{name}.eh_proj", 2 * width, width, bias=False),
        layer,
        partial(store, norm=norm),
        rms_norm(weights, f"{name}.shared_head.norm", width, eps),
    )


def head_of(family: Family) -> tuple[str, Callable[[Weights, CacheRegistry], Head]] | None:
    """A tensor that shows that a checkpoint has its head, and how to build that."""
    after_last = f"model.layers.{family.num_hidden_layers}.enorm.weight"
    match family:
        case Qwen35():
            return "mtp.norm.weight", partial(_of_qwen, family)
        case DeepSeekV3():
            return after_last, partial(_of_deepseek, family)
        case Glm4Moe() | GlmOcr():
            return after_last, partial(_of_glm, family)
        case DeepSeekV4():
            return "mtp.0.enorm.weight", partial(_SeveralStreams, family)
    return None
