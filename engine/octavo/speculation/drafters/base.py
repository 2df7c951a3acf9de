"""What drafters share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.layers.lm_head import LMHead, split_vocabulary
from octavo.loading.config import Fields, Size, config_from
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.windowed import Windowed
from octavo_kernels import Norm


class Drafter(ABC):
    """A model that guesses one token a step. The model that it guesses for is its target.

    As in EAGLE and MTP, its slot i usually pairs the target's state at position i with token i + 1,
    and predicts token i + 2.
    """

    offset: ClassVar[int] = -1  # from a token's position to its slot
    stride: ClassVar[int] = 1  # slots from one draft to the next
    rope_shift: ClassVar[int] = 0  # from a slot to its position in RoPE

    width: int  # of the hidden state that passes from step to step
    # It reads the states that enter these of the target's layers, or else the final ones.
    layer_ids: Sequence[int] = ()
    tapped_width: int = 0

    @abstractmethod
    def follow(self, batch: Batch, states: Tensor) -> Tensor:
        """Fills its cache for the target's step. Returns what each token would give to `step`."""

    @abstractmethod
    def step(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden state for the next step, and logits over the target's vocabulary."""


class DraftLayers(Windowed, kw_only=True):
    """The Llama-style layers of EAGLE-3 and DFlash."""

    sliding_window: Size | None = None

    def usually_slides(self, layer: int) -> bool:
        return False


class _Qwen3DraftLayers(DraftLayers, kw_only=True):
    has_qk_norm: ClassVar = True

    head_dim: Size | None = 128


def read_draft_layers(fields: Fields, name: str) -> DraftLayers:
    """The speculators format has them apart from the drafter's own fields."""
    layers = dict(fields.get("transformer_layer_config") or fields) | {"architectures": None}
    layers.setdefault("model_type", "qwen3")
    return config_from(layers, name, {"llama": DraftLayers, "qwen3": _Qwen3DraftLayers})


def checked_layer_ids(layer_ids: Sequence[int], target: CausalModel) -> Sequence[int]:
    if not layer_ids or not all(0 <= each <= len(target.layers) for each in layer_ids):
        raise StartupError(
            f"The drafter reads the layers {list(layer_ids)!r:.100}, and the model has "
            f"{len(target.layers)}: choose a drafter that was trained for it."
        )
    return layer_ids


class DraftVocabulary:
    """A drafter's embedding and head. Each is the target's unless the checkpoint has its own.

    A head of its own may know only the commonest tokens.
    """

    def __init__(self, weights: Weights, target: CausalModel, width: int, size: int | None) -> None:
        self._embedding, self._head = target.embedding, target.head
        self._vocab_size, size = target.vocab_size, size or target.vocab_size
        can_share = width == target.embedding.size(1)
        if weights.has("embed_tokens.weight") or not can_share:
            self._embedding = weights.declare("embed_tokens.weight", target.vocab_size, width)
        if weights.has("lm_head.weight") or not can_share or size != target.vocab_size:
            rows = split_vocabulary(weights.shard, size)
            projection = Linear.named(weights, "lm_head", width, rows, bias=False)
            self._head = LMHead(projection, weights.shard, size)
        self._head = self._head.for_drafts(weights)
        self._token_ids = None
        if weights.has("d2t") or size != target.vocab_size:
            self._token_ids = weights.declare("d2t", size, dtype=torch.int64, convert=self._ids_of)
        weights.allow_unused("t2d")

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, token_ids)

    def logits(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        logits = self._head(hidden, norm)
        if self._token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return whole.index_copy_(1, self._token_ids, logits)

    def _ids_of(self, offsets: Tensor) -> Tensor:
        token_ids = offsets + torch.arange(len(offsets), device=offsets.device)
        if ((token_ids < 0) | (token_ids >= self._vocab_size)).any():
            raise StartupError(
                "The drafter's d2t names tokens that the model lacks: choose another."
            )
        return token_ids
