"""What all families share: embed, run the layers, project to the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo.distributed.shard import ALONE, Shard
from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheConfig, CacheRegistry, KVCache
from octavo.layers.batch import Batch
from octavo.layers.experts import ExpertSizes
from octavo.layers.linear import Linear
from octavo.layers.lm_head import LMHead, split_vocabulary
from octavo.loading.config import Config
from octavo.loading.quantization import Quantization
from octavo.loading.weights import Weights
from octavo_kernels import Norm, normalize

# These may go unused: vision and audio towers, their projectors, and multi-token prediction.
_BESIDE_TEXT = (
    "vision_tower", "vision_embedder", "visual", "vision_model", "connector", "audio_tower",
    "multi_modal_projector", "mm_projector", "embed_vision", "embed_audio", "mtp",
    "vit", "mlp_AR", "projector", "vision_embed_tokens",
)  # fmt: skip


@dataclass
class CausalModel:
    """A built model, as the model runner calls it.

    A family overrides `embed` if it does more than look tokens up, and `forward` if its layers
    pass on more than the hidden states.
    """

    embedding: Tensor
    layers: Sequence[Callable[..., Any]]  # Each takes (hidden, batch), and adds into hidden.
    final_norm: Norm
    head: LMHead

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    def embed(self, batch: Batch, hidden: Tensor) -> None:
        torch.index_select(self.embedding, 0, batch.input_ids, out=hidden)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Fill `hidden` [tokens, hidden_size] with the last layer's output, before the norm."""
        self.embed(batch, hidden)
        if images := batch.images:
            images.embed(hidden)
        for index, layer in enumerate(self.layers):
            layer(hidden, batch)
            if images:
                images.add_after(index, hidden)

    def normalized(self, hidden: Tensor) -> Tensor:
        return normalize(hidden, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.final_norm)


class Family(Config, kw_only=True):
    """A configuration that can build its model."""

    has_lm_head: bool = True  # Most pooling models need none, and their files may lack it.

    @property
    def block_size_multiple(self) -> int:
        """A block must hold whole rows of a cache that keeps one row for several tokens."""
        return 1

    @property
    def expert_sizes(self) -> ExpertSizes | None:
        """The sizes of the routed experts in an MoE layer, or None for a dense model."""
        return None

    def longrope_threshold(self, max_length: int) -> int:
        """A sequence that outgrows this length is computed anew, at positions shifted by it.

        It is 0 for a model without LongRoPE, and where `max_length` is too short for that.
        """
        return self.rope_parameters.longrope_threshold(max_length)

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        raise NotImplementedError

    def weights(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        files: Sequence[Path] = (),
        shard: Shard = ALONE,
    ) -> Weights:
        """Open the checkpoint for `build`, with its tensors named as in a text-only model."""
        if dtype == torch.float16 and not self.fits_float16:
            raise StartupError(f"{self.model_type} overflows in float16: pass --dtype bfloat16.")
        weights = Weights(dtype, device, quantization, files, shard)
        weights.rename(r"^(module\.|_orig_mod\.)+", "")  # DDP and torch.compile add these.
        weights.rename(r"^(model\.)?language_model\.lm_head\.", "lm_head.")
        weights.rename(r"^(model\.)?language_model\.(model\.)?", "model.")
        weights.rename(r"^model\.text_model\.", "model.")
        weights.rename(r"^(?=(embed_tokens|layers|norm)\.)", "model.")  # It was saved headless.
        weights.skip(*(f"{outer}{part}." for outer in ("", "model.") for part in _BESIDE_TEXT))
        return weights

    def build_on_meta(
        self, dtype: torch.dtype, quantization: Quantization | None = None, shard: Shard = ALONE
    ) -> tuple[Weights, KVCache]:
        """A rank's weights and cache on the meta device, which gives sizes and takes no memory."""
        meta = torch.device("meta")
        weights = self.weights(dtype, meta, quantization, shard=shard)
        config = CacheConfig(dtype, meta, self.block_size_multiple, self.context_limit(None), 1)
        self.build(weights, registry := CacheRegistry(config))
        return weights, registry.place()

    def check_covers_layers(self, name: str, by_layer: Sequence[object] | None) -> None:
        if by_layer is not None and len(by_layer) < self.num_hidden_layers:
            raise ValueError(f"{name} is shorter than num_hidden_layers")

    def skip_mtp_layers(self, weights: Weights, count: int) -> None:
        """Let the layers after the last go unused. They are for multi-token prediction (MTP)."""
        first = self.num_hidden_layers
        weights.skip(*(f"model.layers.{index}." for index in range(first, first + count)))

    def vocabulary(
        self, weights: Weights, embedding_name: str, head_name: str
    ) -> tuple[Tensor, LMHead]:
        """The embedding, which every rank holds whole, and the head. They may be one matrix."""
        shape = self.vocab_size, self.hidden_size
        embedding_key, head_key = f"{embedding_name}.weight", f"{head_name}.weight"
        # As in transformers, a head with weights of its own is used even if declared tied.
        tied = self.tie_word_embeddings and not weights.differ(embedding_key, head_key)
        tied |= not self.has_lm_head  # The embedding then stands in for a head that is not used.
        if tied and weights.has(head_key) and not weights.has(embedding_key):
            embedding_key = head_key  # safetensors keeps only one name of a shared tensor.
        shared = weights.matrix(*shape) if tied and self.has_lm_head else None
        embedding = weights.declare(embedding_key, *shape, into=shared)
        tokens = split_vocabulary(weights.shard, self.vocab_size)
        if tied:
            weights.allow_unused(head_key)
            projection = Linear(tokens.of(embedding))
            if self.has_lm_head:
                weights.packable.append(projection)
                for key in (f"{embedding_name}.weight", head_key):
                    weights.aliases[key] = embedding_key
        else:
            projection = Linear.named(weights, head_name, self.hidden_size, tokens, False)
        return embedding, LMHead(projection, weights.shard, self.vocab_size)
