"""The table of RoPE's cosines and sines, with the scalings that stretch a context."""

import math

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.layers.kv_cache import KVCache
from octavo.loading.config import Rope


def angle_table(rope: Rope, rotated_dim: int, cache: KVCache) -> Tensor:
    """fp32 [length, rotated_dim], as `rotate_and_store` takes it."""
    length, device = cache.max_length, cache.device
    trained_length = rope.original_max_position_embeddings
    if rotated_dim % 2 or not rotated_dim:
        raise StartupError(
            f"RoPE cannot rotate {rotated_dim} channels: check the model's config.json."
        )
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, rotated_dim, 2) / rotated_dim)
    magnitude = 1.0
    match rope.rope_type:
        case "default":
            pass
        case "linear":
            frequencies /= rope.factor
        case "llama3":
            frequencies = _stretch(
                frequencies, rope.factor, _llama3_ramp(rope, trained_length, frequencies)
            )
        case "yarn":
            frequencies = _stretch(
                frequencies, rope.factor, _yarn_ramp(rope, trained_length, rotated_dim)
            )
            magnitude = _yarn_magnitude(rope)
        case other:
            raise StartupError(
                f"RoPE scaling of type {other!r} is not supported: "
                "choose a model with none, or with linear, llama3 or yarn."
            )
    if device.type == "meta":
        return torch.empty(length, rotated_dim, device=device)
    angles = torch.arange(length, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(magnitude)


def _stretch(frequencies: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """Frequencies stay where the ramp is 0, and are divided by `factor` where it is 1."""
    return torch.lerp(frequencies, frequencies / factor, ramp.clamp(0, 1))


def _llama3_ramp(rope: Rope, trained_length: int, frequencies: Tensor) -> Tensor:
    turns = trained_length * frequencies / (2 * math.pi)
    low, high = rope.low_freq_factor, rope.high_freq_factor
    return (high - turns) / max(high - low, 1e-6)


def _yarn_ramp(rope: Rope, trained_length: int, rotated_dim: int) -> Tensor:
    def pair_making(turns: float) -> float:
        ratio = trained_length / (2 * math.pi * turns)
        return rotated_dim * math.log(ratio) / (2 * math.log(rope.rope_theta))

    low, high = pair_making(rope.beta_fast), pair_making(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotated_dim - 1)
    return (torch.arange(rotated_dim // 2) - low) / max(high - low, 0.001)


def _yarn_magnitude(rope: Rope) -> float:
    def grown(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return grown(rope.mscale) / grown(rope.mscale_all_dim)
    return grown(1)
