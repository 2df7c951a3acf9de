"""RoPE: the table of cosines and sines that a configuration describes."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.loading.config import Rope
from octavo_kernels import Frequencies


class Rotary(NamedTuple):
    """A layer's RoPE. Channel i is paired with i + half, or 2i with 2i + 1 if `interleaved`."""

    cos_sin_cache: Tensor
    interleaved: bool = False


def build_cos_sin_cache(rope: Rope, rotated_dim: int, cache: CacheRegistry) -> Tensor:
    """float32 [positions, rotated_dim], as `rotate_and_store` takes it.

    Under LongRoPE, the rows from the threshold on are for sequences that have outgrown it. The
    runner adds the threshold to all positions of such a sequence.
    """
    max_length, device = cache.config.max_length, cache.config.device
    try:
        usual = _frequencies(rope, rotated_dim, long=False)
        if not (threshold := rope.longrope_threshold(max_length)):
            return usual.table(max_length, device)
        long = _frequencies(rope, rotated_dim, long=True)
    except ValueError as error:
        raise StartupError(f"This model's RoPE is invalid ({error}): mend config.json.") from None
    if device.type == "meta":  # On this device, torch.cat would spend a second on imports.
        return long.table(threshold + max_length, device)
    return torch.cat([usual.table(threshold, device), long.table(max_length, device)])


def _frequencies(rope: Rope, rotated_dim: int, long: bool) -> Frequencies:
    stretch = rotated_dim, rope.rope_theta, rope.factor
    trained = rope.original_max_position_embeddings
    match rope.rope_type:
        case "default":
            return Frequencies.plain(rotated_dim, rope.rope_theta)
        case "linear":
            return Frequencies.linear(*stretch)
        case "proportional":  # The pairs span the whole head, and the slowest do not turn.
            frequencies = Frequencies.linear(*stretch)
            frequencies.values[int(rope.partial_rotary_factor * rotated_dim // 2) :] = 0
            return frequencies
        case "llama3":
            low, high = rope.low_freq_factor, rope.high_freq_factor
            return Frequencies.llama3(*stretch, trained, low_freq_factor=low, high_freq_factor=high)
        case "yarn":
            return Frequencies.yarn(
                *stretch,
                trained,
                beta_fast=rope.beta_fast,
                beta_slow=rope.beta_slow,
                truncate=rope.truncate,
                attention_factor=rope.attention_factor,
                mscale=rope.mscale,
                mscale_all_dim=rope.mscale_all_dim,
            )
        case "longrope":
            pair_factors = rope.long_factor if long else rope.short_factor
            return Frequencies.longrope(
                *stretch, trained, pair_factors, attention_factor=rope.attention_factor
            )
    raise StartupError(
        f"RoPE scaling of type {rope.rope_type!r} is not supported: "
        "choose a model with none, or with linear, llama3, yarn, longrope or proportional."
    )
