"""Qwen2 is a Llama with biases on Q, K and V. Qwen3 norms each head of Q and K instead."""

from typing import ClassVar

from octavo.loading.config import Size
from octavo.models.windowed import Windowed


class Qwen(Windowed, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28  # The layers before this one have no window.

    def usually_slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int:
        return super().window(layer) if self.use_sliding_window else 0


class Qwen2(Qwen, kw_only=True):
    num_key_value_heads: Size | None = 32

    @property
    def biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Qwen, kw_only=True):
    has_qk_norm: ClassVar = True

    num_key_value_heads: Size | None = 32
    head_dim: Size | None = 128
