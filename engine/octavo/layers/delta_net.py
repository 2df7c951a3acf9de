"""Gated DeltaNet: linear attention, with a state for each sequence in place of keys and values."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.distributed.shard import Split
from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear, by_part
from octavo.layers.norms import rms_norm
from octavo.loading.weights import Weights
from octavo_kernels import (
    MAX_DELTA_HEAD_DIM,
    DeltaGates,
    Norm,
    draft_updates_shape,
    gated_delta_rule,
    short_convolution,
)


class DeltaSizes(NamedTuple):
    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int


class GatedDeltaNet:
    def __init__(
        self,
        weights: Weights,
        name: str,
        cache: CacheRegistry,
        sizes: DeltaSizes,
        eps: float,
        by_key_head: bool,
    ) -> None:
        """If `by_key_head`, the checkpoint has [key head][q, k, v, z] and [key head][b, a]."""
        width, key_heads, value_heads, key_dim, value_dim, taps = sizes
        if value_heads % key_heads or max(key_dim, value_dim) > MAX_DELTA_HEAD_DIM or taps < 2:
            raise StartupError(
                f"This model's linear attention is not supported: {sizes}. It needs key heads that "
                f"divide the value heads, heads up to {MAX_DELTA_HEAD_DIM} wide and 2 taps or more."
            )
        heads = weights.shard.evenly(value_heads, "linear attention heads")
        keys, inner = weights.shard.key_heads(key_heads) * key_dim, heads * value_dim
        channels = keys + keys + inner
        if by_key_head:
            self.in_proj = _in_proj_by_key_head(weights, name, sizes)
        else:
            parts = {"qkv": channels, "z": inner, "b": heads, "a": heads}
            widths = {f"{name}.in_proj_{part}": count for part, count in parts.items()}
            self.in_proj = [
                (Linear.stacked(weights, width, stack, False), [x.held for x in stack.values()])
                for stack in _stored_alike(weights, widths)
            ]
        self.conv1d = weights.empty(taps, channels)
        weights.declare(f"{name}.conv1d.weight", channels, 1, taps, into=self.conv1d.t())
        self.a_log = weights.declare(f"{name}.A_log", heads, dtype=torch.float32)
        self.dt_bias = weights.declare(f"{name}.dt_bias", heads, dtype=torch.float32)
        self.norm = rms_norm(weights, f"{name}.norm", value_dim, eps)
        self.out_proj = Linear.named(weights, f"{name}.out_proj", inner, width, False)

        max_drafts = cache.config.max_drafts
        self.history = cache.state(taps - 1 + max_drafts, channels.held, dtype=cache.config.dtype)
        self.state = cache.state(heads.held, key_dim, value_dim, dtype=torch.float32)
        num_records = max_drafts or cache.config.max_deferred
        shape = draft_updates_shape(num_records, heads.held, key_dim, value_dim)
        self.draft_updates = cache.state(*shape, dtype=torch.float32)

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor:
        qkv, z, b, a = (
            part
            for projection, widths in self.in_proj
            for part in projection(x, norm=norm).split_with_sizes(widths, 1)
        )
        sequences = batch.state_batch
        qkv = short_convolution(qkv, self.conv1d, self.history.pool, sequences)
        gates = DeltaGates(a, b, self.a_log, self.dt_bias)
        mixed = gated_delta_rule(
            qkv,
            gates,
            self.state.pool,
            sequences,
            gated_norm=(self.norm, z),
            draft_updates=self.draft_updates.pool if batch.drafts or batch.deferred else None,
            deferred=batch.deferred,
        )
        return self.out_proj(mixed, residual=residual)


def _stored_alike(weights: Weights, widths: dict[str, Split]) -> list[dict[str, Split]]:
    """The parts are fused into one projection, or two if only the large ones are quantized."""
    alike = groupby(widths.items(), lambda part: weights.quantized_as(f"{part[0]}.weight"))
    return [dict(group) for _, group in alike]


def _in_proj_by_key_head(
    weights: Weights, name: str, sizes: DeltaSizes
) -> list[tuple[Linear, list[int]]]:
    """The projections, each with the widths of its parts. These are QKV, Z, B and A in all."""
    groups = weights.shard.evenly(sizes.key_heads, "linear attention key heads")
    members = sizes.value_heads // sizes.key_heads
    keys, values = sizes.key_dim, members * sizes.value_dim
    qkvz, ba = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba"

    def qkvz_by_part(rows: Tensor) -> Tensor:
        parts = rows.unflatten(0, (groups.held, -1)).split([keys, keys, values, values], 1)
        return torch.cat([part.flatten(0, 1) for part in parts])

    reorder = {qkvz: qkvz_by_part, ba: by_part(groups.held, 2)}
    outputs = {qkvz: [2 * keys + values, values], ba: [members, members]}  # of one key head
    widths = {part: groups * sum(counts) for part, counts in outputs.items()}
    return [
        (
            Linear.stacked(weights, sizes.width, stack, False, reorder),
            [groups.held * count for part in stack for count in outputs[part]],
        )
        for stack in _stored_alike(weights, widths)
    ]
