"""The least time in which a device could run a workload on a model."""

from typing import NamedTuple

import torch

from octavo.models.base import Family
from octavo_server.bench.hardware import Ceilings
from octavo_server.bench.workloads import Workload


class ModelCost(NamedTuple):
    item_bytes: int
    layer_weights: int
    head_weights: int
    kv_bytes: int  # for each token kept
    attention_flop: int  # for each pair of query and key

    @classmethod
    def of(cls, family: Family, dtype: torch.dtype) -> "ModelCost":
        weights, cache = family.sketch(dtype)
        head_weights = family.vocab_size * family.hidden_size
        vocabulary_weights = head_weights * (1 if family.tie_word_embeddings else 2)
        layer_weights = weights.num_bytes // dtype.itemsize - vocabulary_weights
        attention_flop = 2 * cache.attention.geometry.group * cache.block_bytes // dtype.itemsize
        return cls(dtype.itemsize, layer_weights, head_weights, cache.block_bytes, attention_flop)


def least_seconds(workload: Workload, model: ModelCost, ceilings: Ceilings) -> float:
    """All prompts at once, then all open requests step by step, each at the nearer ceiling.

    A shared prefix is computed once and read once a step. Attention counts as unwindowed.
    """
    prefix, weights = workload.prefix_len, model.layer_weights + model.head_weights
    prompts = [length for length, _ in workload.lengths]
    pairs = prefix**2 / 2 + sum(length * (prefix + length / 2) for length in prompts)
    multiplies = model.layer_weights * (prefix + sum(prompts)) + model.head_weights * len(prompts)
    seconds = ceilings.least_seconds(
        weights * model.item_bytes, 2 * multiplies + model.attention_flop * pairs
    )
    for step in range(1, max(output for _, output in workload.lengths)):
        contexts = [length + step for length, output in workload.lengths if step < output]
        seconds += ceilings.least_seconds(
            weights * model.item_bytes + model.kv_bytes * (prefix + sum(contexts)),
            2 * weights * len(contexts)
            + model.attention_flop * (prefix * len(contexts) + sum(contexts)),
        )
    return seconds
