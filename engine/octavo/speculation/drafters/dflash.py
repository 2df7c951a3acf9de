"""DFlash, as its authors and speculators publish it.

Each layer caches keys and values of one projection of the target's states. A block of the last
token and then masks attends to those and to itself, and gives the token at each mask.
"""

from dataclasses import replace

from msgspec import Struct, field
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import attend
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.layers.rotary import Rotary
from octavo.loading.config import Count, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.speculation.drafters.base import DraftLayers, DraftVocabulary, checked_layer_ids
from octavo_kernels import normalize

MAX_BLOCKS = 32  # in one step; each has a row of logits for every draft


class _OriginalFields(Struct):
    mask_token_id: Count | None = None
    target_layer_ids: list[int] = []  # of the layers that states leave
    block_size: Size | None = None
    causal: bool | None = None


class DFlashConfig(Struct):
    block_size: Size = 16
    dflash_config: _OriginalFields = field(default_factory=_OriginalFields)
    draft_vocab_size: Size | None = None
    mask_token_id: Count | None = None
    aux_hidden_state_layer_ids: list[int] | None = None  # of the layers that states enter
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False  # each token of the block then predicts the one after it

    @property
    def block(self) -> int:
        return self.dflash_config.block_size or self.block_size

    @property
    def max_drafts(self) -> int:
        return self.block - (not self.sample_from_anchor)

    def is_causal(self, slides: bool) -> bool:
        stated = self.dflash_config.causal
        return slides and not self.sliding_window_non_causal if stated is None else stated


class DFlash:
    def __init__(
        self,
        config: DFlashConfig,
        layers: DraftLayers,
        weights: Weights,
        cache: CacheRegistry,
        target: CausalModel,
    ) -> None:
        original, width = config.dflash_config, layers.hidden_size
        entered = config.aux_hidden_state_layer_ids or [i + 1 for i in original.target_layer_ids]
        self.layer_ids = checked_layer_ids(entered, target)
        mask = original.mask_token_id if config.mask_token_id is None else config.mask_token_id
        if mask is None or mask >= target.vocab_size:
            raise StartupError(f"The drafter's mask_token_id is {mask}: mend its config.json.")
        self.mask_token, self.block_size = mask, config.block
        self._first_output = config.block - config.max_drafts
        self.vocabulary = DraftVocabulary(weights, target, width, config.draft_vocab_size)
        self.fc = Linear.named(weights, "fc", len(entered) * target.embedding.size(1), width, False)
        self.hidden_norm = layers.norm(weights, "hidden_norm")
        self.layers = [
            _Layer(config, layers, weights, cache, index, rotary)
            for index, rotary in enumerate(layers.rotaries(cache))
        ]
        self.final_norm = layers.norm(weights, "norm")

    def follow(self, batch: Batch, states: Tensor) -> None:
        context = normalize(self.fc(states), self.hidden_norm)
        for layer in self.layers:
            layer.attention.store(context, batch, None)

    def fill_blocks(self, batch: Batch, num_drafts: int) -> Tensor:
        """`batch` has the blocks' tokens as so many decodes. Returns [drafts, blocks, vocab]."""
        causal = next(iter(batch.paged.values())).lengths
        assert causal is not None
        whole = causal.view(-1, self.block_size).amax(1).repeat_interleave(self.block_size)
        # Attention reads lengths early, so another op must run between it and their making.
        whole *= causal > 0
        bidirectional = batch._replace(
            paged={key: replace(each, lengths=whole) for key, each in batch.paged.items()}
        )
        hidden = self.vocabulary.embed(batch.input_ids)
        for layer in self.layers:
            layer(hidden, batch if layer.is_causal else bidirectional)
        outputs = hidden.unflatten(0, (-1, self.block_size))[:, self._first_output :]
        by_draft = outputs[:, :num_drafts].transpose(0, 1).flatten(0, 1).contiguous()
        return self.vocabulary.logits(by_draft, self.final_norm).unflatten(0, (num_drafts, -1))


class _Layer:
    def __init__(
        self,
        config: DFlashConfig,
        layers: DraftLayers,
        weights: Weights,
        cache: CacheRegistry,
        index: int,
        rotary: Rotary,
    ) -> None:
        name, self.is_causal = f"layers.{index}", config.is_causal(layers.slides(index))
        self.attention_norm = layers.norm(weights, f"{name}.input_layernorm")
        self.attention = layers.attention(weights, f"{name}.self_attn", cache, index, rotary)
        heads, _ = layers.heads(weights)
        self.pages = cache.reader(
            self.attention.attend.pages, heads.held, MAX_BLOCKS * config.block
        )
        self.mlp_norm = layers.norm(weights, f"{name}.post_attention_layernorm")
        self.mlp = layers.feed_forward(weights, f"{name}.mlp", index)

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        qkv, attention = self.attention.qkv(hidden, norm=self.attention_norm), self.attention.attend
        attended = attend(attention.store(qkv, batch), self.pages, batch, attention.options)
        self.attention.out(attended.flatten(1), residual=hidden)
        self.mlp(hidden, norm=self.mlp_norm, residual=hidden)
