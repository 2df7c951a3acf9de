"""The log-probability and rank of given tokens, and the most likely alternatives."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor
from octavo_kernels.language import tl, triton, wait_for_previous_kernel
from octavo_kernels.sampling.filters import best_token, load_logits
from octavo_kernels.type_checks import checks_classes


class Logprobs(NamedTuple):
    logprobs: Tensor  # fp32 [n, 1 + k]: the given token's, then the alternatives', best first
    ranks: Tensor  # int32 [n]: one more than the number of likelier tokens
    top_tokens: Tensor  # int32 [n, k]


@checks_classes
def top_logprobs(logits: Tensor, tokens: Tensor, k: int) -> Logprobs:
    """Score int32 `tokens` [n] under fp32 `logits` [n, vocab], with `k` alternatives each."""
    check_tensor("logits", logits, (None, None), torch.float32, logits.device)
    num_rows, vocab_size = logits.shape
    check_tensor("tokens", tokens, (num_rows,), torch.int32, logits.device)
    if not 0 <= k <= vocab_size:
        raise ValueError(f"k must be from 0 to {vocab_size}, not {k}")
    gpu = launching.gpu_of(logits.device)
    if gpu is None or not num_rows:
        return _twin(logits, tokens, k)
    result = Logprobs(
        logits.new_empty(num_rows, 1 + k), tokens.new_empty(num_rows), tokens.new_empty(num_rows, k)
    )
    tile = min(8192, max(launching.power_of_two(vocab_size), 512))
    launching.launch(
        _logprobs_kernel, gpu, (num_rows,),
        logits, tokens, k, *result, VOCAB=vocab_size, TILE=tile, num_warps=tile // 512,
    )  # fmt: skip
    return result


def _twin(logits: Tensor, tokens: Tensor, k: int) -> Logprobs:
    given = logits.gather(1, tokens.long()[:, None])
    top = logits.topk(k)
    logprobs = torch.cat([given, top.values], 1) - logits.logsumexp(1, keepdim=True)
    return Logprobs(logprobs, (logits > given).sum(1).int() + 1, top.indices.int())


@triton.jit(do_not_specialize=["k"], do_not_specialize_on_alignment=["all_tokens"])
def _logprobs_kernel(
    all_logits: tl.tensor, all_tokens: tl.tensor, k: tl.tensor,
    logprobs: tl.tensor, ranks: tl.tensor, top_tokens: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel(PDL)
    index = tl.program_id(0).to(tl.int64)
    row = all_logits + index * VOCAB
    given = tl.load(row + tl.load(all_tokens + index))
    largest = tl.full((TILE,), -1e30, tl.float32)
    totals, likelier = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        logits = load_logits(row, start + tl.arange(0, TILE), VOCAB)
        new_largest = tl.maximum(largest, logits)
        totals = totals * tl.exp(largest - new_largest) + tl.exp(logits - new_largest)
        largest = new_largest
        likelier += (logits > given).to(tl.int32)
    top = tl.max(largest)
    log_total = tl.log(tl.sum(totals * tl.exp(largest - top)))
    tl.store(logprobs + index * (k + 1), given - top - log_total)
    tl.store(ranks + index, tl.sum(likelier) + 1)

    # Each pass finds the successor of the last, by falling logit and then by rising token.
    last_logit, last_token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for place in range(k):
        best = tl.full((TILE,), float("-inf"), tl.float32)
        winners = tl.full((TILE,), VOCAB, tl.int32)  # none yet
        for start in tl.range(0, VOCAB, TILE, num_stages=3):
            tokens = start + tl.arange(0, TILE)
            logits = load_logits(row, tokens, VOCAB)
            later = (logits < last_logit) | ((logits == last_logit) & (tokens > last_token))
            better = later & (tokens < VOCAB) & ((logits > best) | (winners == VOCAB))
            best, winners = tl.where(better, logits, best), tl.where(better, tokens, winners)
        last_logit, last_token = best_token(best, winners)
        tl.store(logprobs + index * (k + 1) + 1 + place, last_logit - top - log_total)
        tl.store(top_tokens + index * k + place, tl.minimum(last_token, VOCAB - 1))  # for NaN
