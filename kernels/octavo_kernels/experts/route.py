"""Chooses each token's experts, and the weights of their outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


class Routing(NamedTuple):
    """The `top_k` experts with the best scores are chosen, and the scores become their weights.

    A softmax over the top logits is "softmax" with `renormalize`.
    """

    top_k: int
    scoring: str = "softmax"  # or "sigmoid" or "sqrtsoftplus"
    renormalize: bool = True  # a token's weights sum to 1 before they are scaled
    scale: float = 1.0
    bias: Tensor | None = None  # float32 [experts]; counts in the choice but not in the weights
    groups: int = 1  # equal runs of experts, each rated by the sum of its best two
    top_groups: int = 1  # how many of them the choice is made from
    expert_scales: Tensor | None = None  # float32 [experts]; multiply the final weights
    # Every token also takes one more expert, the stack's last. Its weight is 1 if "plain". If
    # "gated" it is the sigmoid of one more logit.
    shared: str | None = None

    def check(self, num_experts: int) -> None:
        if self.scoring not in _SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(_SCORINGS)}, not {self.scoring!r}")
        if self.shared not in (None, "plain", "gated"):
            raise ValueError(f"shared must be None, 'plain' or 'gated', not {self.shared!r}")
        if not 1 <= self.top_groups <= self.groups or num_experts % self.groups:
            raise ValueError(
                f"groups must divide the {num_experts} experts and be at least top_groups, "
                f"not {self.groups} with {self.top_groups}"
            )
        if self.top_groups < self.groups == num_experts:
            raise ValueError("groups must each hold two experts or more")
        if not 1 <= self.top_k <= (most := num_experts // self.groups * self.top_groups):
            raise ValueError(f"top_k must be from 1 to {most}, not {self.top_k}")


def route(logits: Tensor, routing: Routing, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From `logits` [tokens, experts]: int32 experts and float32 weights, both [tokens, top_k].

    A token's experts are distinct and exist, even if its logits are NaN. Given `chosen`, as by
    a hash of the token, only the weights are computed. A shared expert adds a last column.
    """
    check_activations("logits", logits)
    num_tokens, num_experts = len(logits), logits.size(1) - (routing.shared == "gated")
    routing.check(num_experts)
    shape, device = (num_tokens, routing.top_k + bool(routing.shared)), logits.device
    for name in ("bias", "expert_scales"):
        if (values := getattr(routing, name)) is not None:
            check_tensor(name, values, (num_experts,), torch.float32, device)
    if chosen is not None:
        if routing.shared:
            raise ValueError("chosen cannot be given beside routing.shared")
        check_tensor("chosen", chosen, shape, torch.int32, device)
    gpu = launching.gpu_of(device)
    if gpu is None or not num_tokens:
        return route_twin(logits, routing, chosen)
    given = chosen is not None
    if chosen is None:
        chosen = torch.empty(shape, dtype=torch.int32, device=device)
    weights = torch.empty(shape, dtype=torch.float32, device=device)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    launching.launch(
        _route_kernel, gpu, (num_tokens,),
        logits, logits.stride(0), routing.bias, routing.expert_scales, float(routing.scale),
        chosen, weights,
        GROUPS=groups, MEMBERS=num_experts // groups, TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k, SCORING=routing.scoring, RENORMALIZE=routing.renormalize, GIVEN=given,
        SHARED=routing.shared, num_warps=1,
    )  # fmt: skip
    return chosen, weights


def route_twin(logits: Tensor, routing: Routing, chosen: Tensor | None) -> tuple[Tensor, Tensor]:
    logits, gate = logits.float(), logits.new_ones(len(logits), 1, dtype=torch.float32)
    if routing.shared == "gated":
        logits, gate = logits[:, :-1], logits[:, -1:].sigmoid()
    scores = _SCORINGS[routing.scoring](logits)
    if chosen is None:
        merits = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.groups:
            merits = merits.unflatten(1, (routing.groups, -1))
            ratings = merits.topk(2).values.sum(-1)
            worst = ratings.topk(routing.groups - routing.top_groups, largest=False).indices
            merits = merits.scatter(1, worst[..., None].expand(-1, -1, merits.size(2)), -torch.inf)
        chosen = merits.flatten(1).topk(routing.top_k).indices.int()
    weights = scores.gather(1, chosen.long())
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[chosen]
    weights *= routing.scale
    if routing.shared:
        return F.pad(chosen, (0, 1), value=scores.size(1)), torch.cat([weights, gate], 1)
    return chosen, weights


_EXCLUDED = tl.constexpr(-(2**31))  # ranks below every float


@triton.jit
def _rank(merits: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. NaN has a place in it, and a warp finds the best at once."""
    bits = merits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _best(ranks: tl.tensor, names: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(ranks == tl.max(ranks), names, 1 << 30))


@triton.jit
def _in_best_groups(merits: tl.tensor, real: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    groups, members = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    merits = tl.where(real, merits, float("-inf"))
    first, where = tl.max(merits, 1, return_indices=True)
    second = tl.max(tl.where(members == where[:, None], float("-inf"), merits), 1)
    ranks = tl.where(tl.max(real.to(tl.int32), 1) > 0, _rank(first + second), _EXCLUDED)
    kept = groups < 0
    for _ in tl.static_range(TOP_GROUPS):
        kept |= groups == _best(tl.where(kept, _EXCLUDED, ranks), groups)
    return real & kept[:, None]


@triton.jit
def _route_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, bias: tl.tensor, expert_scales: tl.tensor,
    scale: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, GIVEN: tl.constexpr, SHARED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    EXPERTS: tl.constexpr = GROUPS * MEMBERS
    token = tl.program_id(0).to(tl.int64)
    first = token * (TOP_K if SHARED is None else TOP_K + 1)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    real = (groups < GROUPS) & (members < MEMBERS)
    experts = tl.where(real, groups * MEMBERS + members, -1)
    places = tl.arange(0, triton.next_power_of_2(TOP_K))
    correction = 0.0 if bias is None else tl.load(bias + experts, real, 0.0)
    wait_for_previous_kernel(PDL)

    logits += token * logits_stride
    scores = tl.load(logits + experts, real, float("-inf")).to(tl.float32)
    gate = tl.sigmoid(tl.load(logits + EXPERTS).to(tl.float32)) if SHARED == "gated" else 1.0
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        small = tl.exp(-tl.abs(scores))  # 1 + small would round away most of a tiny one
        series = small * (1.0 - small * (0.5 - small * (1 / 3 - small * 0.25)))
        scores = tl.sqrt(
            tl.maximum(scores, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
        )
    eligible = real
    if GROUPS > 1:
        eligible = _in_best_groups(scores + correction, real, TOP_GROUPS)
    ranks = tl.where(eligible, _rank(scores + correction), _EXCLUDED)

    picks, shares = tl.zeros(places.shape, tl.int32), tl.zeros(places.shape, tl.float32)
    for place in tl.static_range(TOP_K):
        pick = tl.load(chosen + first + place) if GIVEN else _best(ranks, experts)
        ranks = tl.where(experts == pick, _EXCLUDED, ranks)
        picks = tl.where(places == place, pick, picks)
        shares = tl.where(places == place, tl.sum(tl.where(experts == pick, scores, 0.0)), shares)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + picks)
    if not GIVEN:
        tl.store(chosen + first + places, picks, places < TOP_K)
    tl.store(weights + first + places, shares * scale, places < TOP_K)
    if SHARED is not None:
        tl.store(chosen + first + TOP_K, EXPERTS)
        tl.store(weights + first + TOP_K, gate)
