"""Norms, read from a checkpoint. A projection or attention applies them."""

from octavo.loading.weights import Weights
from octavo_kernels import Norm


def rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.want(f"{name}.weight", width), eps)


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    gain, shift = weights.want(f"{name}.weight", width), weights.want(f"{name}.bias", width)
    return Norm(gain, eps, shift, centered=True)
