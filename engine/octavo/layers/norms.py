"""RMSNorm and LayerNorm. Most only declare the weights: the next kernel applies the norm."""

import torch
from torch import Tensor

from octavo.loading.weights import Weights
from octavo_kernels import Norm, normalize


class GroupedRMSNorm:
    """Each of `groups` runs of channels has a mean square of its own. No projection fuses it."""

    def __init__(self, norm: Norm, groups: int) -> None:
        self._gain = norm.weight
        self._unit = Norm(norm.weight.new_ones(len(norm.weight) // groups), norm.eps)

    def __call__(self, x: Tensor) -> Tensor:
        runs = x.reshape(-1, len(self._unit.weight))
        return normalize(runs, self._unit).view(x.shape).mul_(self._gain)


def rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.declare(f"{name}.weight", width), eps)


def offset_rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    """An RMSNorm that multiplies by 1 + weight. The sum is float32, to keep the low bits."""
    gain = weights.declare(f"{name}.weight", width, dtype=torch.float32, convert=lambda w: 1 + w)
    return Norm(gain, eps)


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    gain, shift = weights.declare(f"{name}.weight", width), weights.declare(f"{name}.bias", width)
    return Norm(gain, eps, shift, centered=True)
