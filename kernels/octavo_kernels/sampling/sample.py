"""Draws one token for each row of logits, each row under its own settings."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.sampling.filters import best_token, filtered_token, load_logits
from octavo_kernels.sampling.noise import gumbel
from octavo_kernels.sampling.settings import (
    BATCH_INDEX,
    DRAFTS_BEFORE,
    FREQUENCY,
    MASK_ROW,
    NUM_WORDS,
    PRESENCE,
    REPETITION,
    REQ_INDEX,
    TEMPERATURE,
    WORDS,
    StepTokens,
    has_penalties,
    load_float,
)
from octavo_kernels.sampling.twin import sample_twin

_CHUNK, _FILTER_TILE = 2048, 8192


def sample(
    logits: Tensor, settings: Tensor, tokens: StepTokens, seen: Tensor, masks: Tensor, draws: Tensor
) -> None:
    """Apply masks, penalties, temperature, min-p, top-k and top-p, in that order, and draw.

    logits    fp32 [n, vocab]; masks and penalties are applied in place
    settings  int32 [n, words]: a `SETTINGS` record for each row of logits
    seen      int16 [requests, vocab]: for requests with penalties, twice the times that each token
              was generated, plus one if it is in the prompt. A row also counts its drafts.
    masks     int32 [any, ceil(vocab / 32)]: bit t % 32 of word t // 32 allows token t
    draws     int32 [n, 2]: receives the token, and whether the draw failed, which it does
              if a logit is NaN or +inf or none is allowed. The token is then 0.
    """
    device = logits.device
    check_tensor("logits", logits, (None, None), torch.float32, device)
    num_rows, vocab_size = logits.shape
    check_tensor("settings", settings, (num_rows, NUM_WORDS), torch.int32, device)
    check_tensor("draws", draws, (num_rows, 2), torch.int32, device)
    check_tensor("seen", seen, (None, vocab_size), torch.int16, device)
    mask_shape = (len(masks), launching.ceil_div(vocab_size, 32))
    check_tensor("masks", masks, mask_shape, torch.int32, device)
    if not num_rows:
        return
    gpu = launching.gpu_of(device)
    if gpu is None:
        return sample_twin(logits, settings, tokens, seen, masks, draws)
    num_chunks = launching.ceil_div(vocab_size, _CHUNK)
    summaries = logits.new_empty(num_rows, 3, num_chunks)
    launching.launch(
        _scan_kernel, gpu, (num_chunks, num_rows),
        logits, settings, *tokens, seen, masks, summaries, VOCAB=vocab_size, CHUNK=_CHUNK,
    )  # fmt: skip
    tile = min(_FILTER_TILE, max(launching.power_of_two(vocab_size), 512))
    launching.launch(
        _pick_kernel, gpu, (num_rows,),
        logits, settings, tokens.positions, summaries, draws,
        VOCAB=vocab_size, CHUNKS=num_chunks, TILE=tile, num_warps=tile // 512,
    )  # fmt: skip


@triton.jit
def _scan_kernel(
    all_logits: tl.tensor, settings: tl.tensor, input_ids: tl.tensor, positions: tl.tensor,
    seen: tl.tensor, masks: tl.tensor, summaries: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Summarize one chunk of a row: its largest logit, best noisy logit, and that token."""
    let_next_kernel_start(PDL)
    chunk, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = tokens < VOCAB
    row, record = all_logits + index * VOCAB, settings + index * WORDS
    wait_for_previous_kernel(PDL)

    logits = load_logits(row, tokens, VOCAB)
    mask_row, penalized = tl.load(record + MASK_ROW), has_penalties(record)
    temperature, place = load_float(record + TEMPERATURE), tl.load(record + BATCH_INDEX)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + tokens // 32, inside, 0)
        logits = tl.where((words >> (tokens % 32)) & 1 != 0, logits, float("-inf"))
    if penalized:
        uses = tl.load(seen + tl.load(record + REQ_INDEX).to(tl.int64) * VOCAB + tokens, inside, 0)
        uses = uses.to(tl.int32)
        for back in range(tl.load(record + DRAFTS_BEFORE)):
            uses += tl.where(tokens == tl.load(input_ids + place - back), 2, 0)
        repetition = tl.where(uses > 0, load_float(record + REPETITION), 1.0)
        logits = tl.where(logits > 0.0, logits / repetition, logits * repetition)
        logits -= (uses >> 1).to(tl.float32) * load_float(record + FREQUENCY)
        logits -= tl.where(uses > 1, load_float(record + PRESENCE), 0.0)
    if (mask_row >= 0) | penalized:
        tl.store(row + tokens, logits, inside)

    logits = tl.where(logits == logits, logits, float("inf"))  # a maximum would skip NaN
    scores = logits
    if temperature > 0.0:
        scores += temperature * gumbel(record, tl.load(positions + place) + 1, tokens)
    score, token = best_token(scores, tokens)
    summary = summaries + index * 3 * tl.num_programs(0) + chunk
    tl.store(summary, tl.max(logits))
    tl.store(summary + tl.num_programs(0), score)
    tl.store(summary + 2 * tl.num_programs(0), token.to(tl.float32))


@triton.jit
def _pick_kernel(
    all_logits: tl.tensor, settings: tl.tensor, positions: tl.tensor, summaries: tl.tensor,
    draws: tl.tensor, VOCAB: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    index = tl.program_id(0).to(tl.int64)
    record = settings + index * WORDS
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    summary = summaries + index * 3 * CHUNKS
    wait_for_previous_kernel(PDL)

    top = tl.max(load_logits(summary, chunks, CHUNKS))
    winners = tl.load(summary + 2 * CHUNKS + chunks, chunks < CHUNKS, 0.0).to(tl.int32)
    token = best_token(load_logits(summary + CHUNKS, chunks, CHUNKS), winners)[1]
    failed = tl.abs(top) > 1e38
    if failed:
        token = 0
    elif load_float(record + TEMPERATURE) > 0.0:
        row = all_logits + index * VOCAB
        position = tl.load(positions + tl.load(record + BATCH_INDEX))
        token = filtered_token(row, record, position + 1, token, top, VOCAB, TILE)
    tl.store(draws + 2 * index, token)
    tl.store(draws + 2 * index + 1, failed.to(tl.int32))
