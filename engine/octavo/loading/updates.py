"""Finds the parameters that a trainer's tensors are for."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor

from octavo.errors import InvalidRequest
from octavo.loading.weights import Weights
from octavo_kernels import Quantized

# transformers stacks a layer's experts, which most checkpoints store one by one.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up": [("up_proj",)],
    "down": [("down_proj",), ("w2",)],
}


def match_parameters(weights: Weights, tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """Each parameter's name and new value. It raises `InvalidRequest` if any tensor misfits."""
    pairs = []
    for given, tensor in tensors.items():
        for name, value in _pieces(weights, weights.renamed(given), tensor):
            if name in weights.parameters:
                _check(weights, name, value, given)
                pairs.append((name, value))
            elif not weights.may_go_unused(name):
                is_adapter = "lora_" in name or name.startswith("base_model.")
                remedy = "merge the adapter first" if is_adapter else "use the checkpoint's names"
                raise InvalidRequest(f"The model has no tensor {given!r:.200}: {remedy}.")
    return pairs


def _pieces(weights: Weights, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    known = weights.parameters
    if name not in known and (match := _STACKED.fullmatch(name)) and tensor.ndim == 3:
        for parts in _EXPERT_PARTS[match[2]]:
            keys = [f"{match[1]}.{{}}.{part}.weight" for part in parts]
            last, beyond = (keys[0].format(len(tensor) + step) for step in (-1, 0))
            if last in known and beyond not in known:
                for index, expert in enumerate(tensor):
                    values = expert.tensor_split(len(keys))
                    yield from zip((key.format(index) for key in keys), values, strict=True)
                return
        if f"{name}.weight" in known:
            name += ".weight"
    yield weights.aliases.get(name, name), tensor


def _check(weights: Weights, name: str, value: Tensor, given: str) -> None:
    parameter = weights.parameters[name]
    is_coded = isinstance(parameter.target, Quantized) and not parameter.rounded
    if is_coded or (value.is_floating_point() and value.itemsize == 1):
        raise InvalidRequest(
            f"{given} is quantized, and cannot be updated from a tensor: serve the 16-bit "
            "checkpoint with --quantization fp8, or save a new one and call reload_weights."
        )
    if value.shape != parameter.stored_shape or value.is_floating_point() != parameter.takes_floats:
        raise InvalidRequest(
            f"{given} gives {value.dtype} {list(value.shape)}, where the model has "
            f"{'floats' if parameter.takes_floats else 'integers'} "
            f"of shape {list(parameter.stored_shape)}."
        )
