"""The least work in which any engine could run a workload on a model."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from octavo.bench.workloads import Workload
from octavo.distributed.shard import held
from octavo.kv_cache.storage import KVCache, Pages
from octavo.loading.weights import Weights
from octavo.models.base import Family
from octavo.models.k2_horizon import K2Horizon
from octavo_kernels import Quantized


class Work(NamedTuple):
    num_bytes: float  # read from the device's memory
    flop: float  # in 16 bits. One in FP8 counts half, as tensor cores do it twice as fast.


class Keys(NamedTuple):
    """The keys and values of the layers that share a window."""

    window: int
    token_bytes: float
    pair_flop: int  # for each pair of query and key

    def seen(self, length: float) -> float:
        return min(length, self.window or length)

    def pairs(self, length: int) -> float:
        """The pairs of query and key in a prompt of this length."""
        return self.seen(length) * (length - self.seen(length) / 2)


class ModelCost(NamedTuple):
    weight_bytes: int  # that one token reads
    layer_weights: int  # that one token is multiplied by
    head_weights: int
    state_bytes: int
    keys: list[Keys]
    fp8_weights: int  # the layers' that meet FP8 activations
    expert_bytes: int  # of all routed experts
    token_share: float  # of those, for one token

    @classmethod
    def of(
        cls, weights: Weights, cache: KVCache, family: Family, fp8_keys: bool = False
    ) -> "ModelCost":
        head_weights = family.vocab_size * family.hidden_size
        looked_up = 0 if family.tie_word_embeddings else head_weights
        kinds: Counter[Keys] = Counter()
        for layer in cache.paged:
            if isinstance(layer, Pages):  # of the other caches, a step reads only a part
                sizes = layer.attention.geometry
                token_bytes = sizes.page_bytes / sizes.page_size
                if fp8_keys:
                    token_bytes /= sizes.dtype.itemsize
                flop = 2 * sizes.num_heads * (sizes.head_dim + sizes.value_dim)
                kinds[Keys(layer.window, token_bytes, flop)] += 1
        num_bytes = num_weights = fp8_weights = expert_bytes = 0.0
        for name, parameter in weights.parameters.items():
            share = _share_read_by_a_token(name, held(parameter.shape[0]), family)
            num_bytes += share * parameter.target.nbytes
            num_weights += (count := share * math.prod(map(held, parameter.shape)))
            if isinstance(parameter.target, Quantized) and parameter.target.format.fp8_inputs:
                fp8_weights += count
            if ".experts." in name:
                expert_bytes += parameter.target.nbytes
        return cls(
            round(num_bytes) - looked_up * weights.dtype.itemsize,
            round(num_weights) - looked_up - head_weights,
            head_weights,
            cache.state_bytes,
            [Keys(window, size * n, flop * n) for (window, size, flop), n in kinds.items()],
            round(fp8_weights),
            round(expert_bytes),
            _share_read_by_a_token(".experts.", 1, family),
        )


def _share_read_by_a_token(name: str, num_rows: int, family: Family) -> float:
    if ".experts." in name and (sizes := family.expert_sizes):
        return sizes.top_k / sizes.num_experts
    if ".v_experts." in name and isinstance(family, K2Horizon):
        return family.mova_num_experts_per_tok / family.mova_num_experts
    return 1 / num_rows if ".embed_tokens_per_layer." in name else 1.0


def least_work(
    workload: Workload, model: ModelCost, expert_share: float | None = None
) -> Iterator[Work]:
    """The work of each step: all prompts at once, then a token for every open request.

    A shared prefix is computed once and read once a step. A decode step reads `expert_share` of
    the experts, by default those of one token.
    """
    prefix, prompts = workload.prefix_len, [length for length, _ in workload.lengths]
    per_token = model.layer_weights - model.fp8_weights / 2
    more_experts = model.expert_bytes * ((expert_share or model.token_share) - model.token_share)
    multiplies = per_token * (prefix + sum(prompts)) + model.head_weights * len(prompts)
    flop = 2.0 * multiplies
    for keys in model.keys:
        own_pairs = sum(keys.pairs(prefix + length) - keys.pairs(prefix) for length in prompts)
        flop += keys.pair_flop * (keys.pairs(prefix) + own_pairs)
    yield Work(model.weight_bytes, flop)
    for step in range(1, max(output for _, output in workload.lengths)):
        contexts = [length + step for length, output in workload.lengths if step < output]
        num_bytes = model.weight_bytes + more_experts + model.state_bytes * len(contexts)
        flop = 2.0 * (per_token + model.head_weights) * len(contexts)
        for keys in model.keys:
            shared = keys.seen(prefix + min(contexts)) - keys.seen(min(contexts))
            num_bytes += keys.token_bytes * (shared + sum(map(keys.seen, contexts)))
            flop += keys.pair_flop * sum(keys.seen(prefix + length) for length in contexts)
        yield Work(num_bytes, flop)
