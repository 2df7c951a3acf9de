"""Moves each request on by the tokens that were drawn for it.

Every position is drawn with the noise that it would have had without drafts. So keeping drafts
for as long as they equal the draws gives exactly the tokens of a plain run.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.sampling.progress import (
    DRAFTS,
    LAST_TOKEN_AT,
    NUM_COMPUTED_AT,
    NUM_SAMPLED_AT,
)
from octavo_kernels.sampling.settings import (
    BATCH_INDEX,
    DRAFTS_AFTER,
    DRAFTS_BEFORE,
    MAX_SEEN,
    REQ_INDEX,
    SETTINGS,
    WORDS,
    StepTokens,
    has_penalties,
    has_penalties_twin,
)


def accept(
    draws: Tensor, settings: Tensor, tokens: StepTokens, seen: Tensor, progress: Tensor
) -> None:
    """Record `sample`'s `draws` in `progress`, and count the tokens that are kept in `seen`.

    A request's draws follow each other. One that failed is reported only if it is the first.
    A later one ends the run of drafts, and fails again as the first of the next step.
    """
    gpu = launching.gpu_of(draws.device)
    if gpu is None:
        return _twin(draws, settings, tokens, seen, progress)
    launching.launch(
        _accept_kernel, gpu, (len(draws),), draws, settings, *tokens, seen, progress,
        VOCAB=seen.size(1), PROGRESS_WIDTH=progress.size(1), SEEN_LIMIT=MAX_SEEN, num_warps=1,
    )  # fmt: skip


def _twin(
    draws: Tensor, settings: Tensor, tokens: StepTokens, seen: Tensor, progress: Tensor
) -> None:
    records = settings.numpy().view(SETTINGS)[:, 0]
    (drawn, failed), uses, held = draws.T.tolist(), seen.numpy(), progress.numpy()
    input_ids, positions = (each.numpy() for each in tokens)
    penalized = has_penalties_twin(records)
    for first in (records["drafts_before"] == 0).nonzero()[0].tolist():
        place, req_index, num_drafts = records[["batch_index", "req_index", "drafts_after"]][first]
        last = first
        while (
            last - first < num_drafts
            and drawn[last] == input_ids[place + 1 + last - first]
            and not (failed[last] or failed[last + 1])
        ):
            last += 1
        count = last - first + 1
        held[req_index, :DRAFTS] = positions[place] + count, count - failed[first], drawn[last]
        for token in drawn[first : last + 1] if penalized[first] else ():
            uses[req_index, token] += 2 * (uses[req_index, token] < MAX_SEEN)


@triton.jit
def _accept_kernel(
    all_draws: tl.tensor, settings: tl.tensor, input_ids: tl.tensor, positions: tl.tensor,
    seen: tl.tensor, progress: tl.tensor,
    VOCAB: tl.constexpr, PROGRESS_WIDTH: tl.constexpr, SEEN_LIMIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    record, draws = settings + tl.program_id(0) * WORDS, all_draws + 2 * tl.program_id(0)
    wait_for_previous_kernel(PDL)
    if tl.load(record + DRAFTS_BEFORE) == 0:
        place, req_index = tl.load(record + BATCH_INDEX), tl.load(record + REQ_INDEX)
        failed = tl.load(draws + 1)
        count = tl.full((), 1, tl.int32)
        for draft in range(1, 1 + tl.load(record + DRAFTS_AFTER)):
            matches = tl.load(draws + 2 * draft - 2) == tl.load(input_ids + place + draft)
            is_sound = (failed | tl.load(draws + 2 * draft + 1)) == 0
            count += ((count == draft) & matches & is_sound).to(tl.int32)

        held = progress + req_index * PROGRESS_WIDTH
        tl.store(held + NUM_COMPUTED_AT, tl.load(positions + place) + count)
        tl.store(held + NUM_SAMPLED_AT, count - failed)
        tl.store(held + LAST_TOKEN_AT, tl.load(draws + 2 * count - 2))
        if has_penalties(record):
            for kept in range(count):
                entry = seen + req_index.to(tl.int64) * VOCAB + tl.load(draws + 2 * kept)
                uses = tl.load(entry, volatile=True)  # a token may be kept twice
                tl.store(entry, uses + 2, uses < SEEN_LIMIT)
