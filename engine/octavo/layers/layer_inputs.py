"""Per-layer embeddings, with which Gemma 4's small models give each layer an input of its own."""

from torch import Tensor

from octavo.layers.batch import Batch
from octavo.layers.linear import Linear, activation_named
from octavo.layers.norms import rms_norm
from octavo.loading.config import Config
from octavo.loading.weights import Weights
from octavo_kernels import add_normalized, normalize


class LayerInputs:
    """For each layer, a small embedding of the token, plus a projection of the large one."""

    def __init__(self, weights: Weights, config: Config, rows: int, width: int, eps: float) -> None:
        self.width, total = width, config.num_hidden_layers * width
        self.embedding = weights.want("model.embed_tokens_per_layer.weight", rows, total)
        name = "model.per_layer_model_projection"
        self.projection = Linear.named(weights, name, config.hidden_size, total, bias=False)
        eps *= config.hidden_size  # the same as dividing the projection by its root
        self.norm = rms_norm(weights, "model.per_layer_projection_norm", width, eps)

    def __call__(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """For each layer, [tokens, width]."""
        inputs = normalize(self.projection(hidden).view(-1, self.width), self.norm)
        embedded = self.embedding.index_select(0, batch.input_ids).view(-1, self.width)
        inputs.add_(embedded, alpha=self.width**0.5).mul_(0.5**0.5)
        return inputs.view(len(hidden), -1, self.width).unbind(1)


class InputGate:
    """A third part of a layer, in which the states gate the layer's own input."""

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
