"""Mistral: a Llama with a sliding window."""

from octavo.loading.config import Size
from octavo.models.windowed import Windowed


class Mistral(Windowed, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
