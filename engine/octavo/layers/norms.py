"""Norms, read from a checkpoint. A projection or attention applies them."""

import torch

from octavo.loading.weights import Weights
from octavo_kernels import Norm


def rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.want(f"{name}.weight", width), eps)


def offset_rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    """Multiplies by 1 + weight, a sum that would lose the weight's low bits in 16-bit floats."""
    gain = weights.want(f"{name}.weight", width, dtype=torch.float32, convert=lambda w: 1 + w)
    return Norm(gain, eps)


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    gain, shift = weights.want(f"{name}.weight", width), weights.want(f"{name}.bias", width)
    return Norm(gain, eps, shift, centered=True)
