"""RMSNorm and LayerNorm. These only declare the weights: the next kernel applies the norm."""

import torch

from octavo.loading.weights import Weights
from octavo_kernels import Norm


def rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.declare(f"{name}.weight", width), eps)


def offset_rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    """An RMSNorm that multiplies by 1 + weight. The sum is float32, to keep the low bits."""
    gain = weights.declare(f"{name}.weight", width, dtype=torch.float32, convert=lambda w: 1 + w)
    return Norm(gain, eps)


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    gain, shift = weights.declare(f"{name}.weight", width), weights.declare(f"{name}.bias", width)
    return Norm(gain, eps, shift, centered=True)
