"""Copies the hidden states between a model's layers, which each layer then overwrites."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from octavo.models.base import CausalModel


def tap_layers(model: CausalModel, layer_ids: Sequence[int], into: Tensor) -> None:
    """From now on, the states that enter these layers lie side by side in `into` [tokens, width].

    The number of layers stands for the states that leave the last one.
    """
    model.layers = layers = list(model.layers)
    for layer_id, part in zip(layer_ids, into.chunk(len(layer_ids), 1), strict=True):
        index = min(layer_id, len(layers) - 1)
        layers[index] = _tapped(layers[index], part, is_before=index == layer_id)


def _tapped(layer: Callable[..., Any], into: Tensor, is_before: bool) -> Callable[..., Any]:
    def call(hidden: Tensor, *others: Any) -> Any:
        if is_before:
            into[: len(hidden)] = hidden.flatten(1)
            return layer(hidden, *others)
        result = layer(hidden, *others)
        into[: len(hidden)] = (hidden if result is None else result).flatten(1)
        return result

    return call
