"""`sample` in PyTorch, by the kernel's method: best noisy logit, then reject and redraw."""

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.sampling.noise import gumbel_twin
from octavo_kernels.sampling.settings import SETTINGS, StepTokens, has_penalties_twin


def sample_twin(
    logits: Tensor, settings: Tensor, step: StepTokens, seen: Tensor, masks: Tensor, draws: Tensor
) -> None:
    records = settings.numpy().view(SETTINGS)[:, 0]
    if (masked := records["mask_row"] >= 0).any():
        words = masks[_field(records[masked], "mask_row")]
        bits = (words[:, :, None] >> torch.arange(32, dtype=torch.int32) & 1).flatten(1)
        places = torch.from_numpy(masked)
        logits[places] = logits[places].masked_fill(bits[:, : logits.size(1)] == 0, -torch.inf)
    if (penalized := has_penalties_twin(records)).any():
        logits[penalized] = _penalize(logits[penalized], records[penalized], step.input_ids, seen)

    top, tokens = logits.max(1)
    failed = ~(top.abs() <= 1e38)
    if (random := (records["temperature"] > 0) & ~failed.numpy()).any():
        positions = step.positions[records["batch_index"][random]] + 1
        tokens[random] = _draw(logits[random], records[random], positions, top[random, None])
    tokens[failed] = 0
    torch.stack([tokens.int(), failed.int()], 1, out=draws)


def _field(records: np.ndarray, name: str) -> Tensor:
    return torch.from_numpy(records[name].copy())


def _penalize(logits: Tensor, records: np.ndarray, input_ids: Tensor, seen: Tensor) -> Tensor:
    uses = seen[_field(records, "req_index")].int()
    for back in range(records["drafts_before"].max()):
        rows = (records["drafts_before"] > back).nonzero()[0]
        uses[rows, input_ids[records["batch_index"][rows] - back]] += 2
    repetition = torch.where(uses > 0, _field(records, "repetition_penalty")[:, None], 1.0)
    logits = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits -= (uses >> 1) * _field(records, "frequency_penalty")[:, None]
    return logits - (uses > 1) * _field(records, "presence_penalty")[:, None]


def _draw(logits: Tensor, records: np.ndarray, positions: Tensor, top: Tensor) -> Tensor:
    temperature, top_p = _field(records, "temperature")[:, None], _field(records, "top_p")
    if records["min_p"].any():
        floor = top + temperature * _field(records, "min_p").log()[:, None]
        logits = logits.masked_fill(logits < floor, -torch.inf)
    if records["top_k"].any():
        top_k = _field(records, "top_k").long().clamp(max=logits.size(1))[:, None]
        kth = logits.topk(int(top_k.max())).values.gather(1, (top_k - 1).clamp(min=0))
        logits = logits.masked_fill((logits < kth) & (top_k > 0), -torch.inf)
    noise = gumbel_twin(_field(records, "seed"), positions, logits.size(1))
    scores = noise.mul_(temperature).add_(logits)
    tokens = scores.max(1).indices

    untested = (top_p < 1).nonzero()[:, 0]
    while len(untested):
        rows = logits[untested]
        above = rows > rows.gather(1, tokens[untested, None])
        weights = ((rows - top[untested]) / temperature[untested]).softmax(1)
        rejected = ((weights * above).sum(1) >= top_p[untested]) & above.any(1)
        untested = untested[rejected]
        tokens[untested] = scores[untested].masked_fill(~above[rejected], -torch.inf).argmax(1)
    return tokens
