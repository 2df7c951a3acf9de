"""Made-up steps, to compile every kernel and to measure memory before the first request."""

import numpy as np

from octavo.messages import MAX_LOGPROBS, EngineRequest, Sampling
from octavo.running.runner import Runner
from octavo.running.sampler import Masks
from octavo.scheduling.request import Admission, Piece, Step

_EVERY_OPTION = Sampling(top_k=1, top_p=0.5, presence_penalty=1.0, logit_bias={0: 1.0}, seed=0)


def rehearse(
    runner: Runner, lengths: list[int], vocab_size: int, *, costliest: bool = False
) -> None:
    """Run a step of pieces with these lengths. They all read and write block 0."""
    step = Step()
    for row, length in enumerate(lengths):
        spec = EngineRequest(row, [0] * length, 1, Sampling(seed=0))
        if costliest:
            sampling = _EVERY_OPTION if row == 0 else spec.sampling
            spec = EngineRequest(
                row, spec.prompt, 1, sampling, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS
            )
        step.admissions.append(Admission(spec, row, []))
        step.pieces.append(Piece(spec, row, 0, spec.prompt, True))
    masks = None
    if costliest:
        bits = np.full((len(lengths), -(-vocab_size // 32)), -1, np.int32)
        masks = Masks(list(range(len(lengths))), bits)
    runner.sampler.draw(runner.forward(step), masks)


def piece_lengths(num_tokens: int, num_pieces: int, max_length: int) -> list[int]:
    """As many of `num_tokens` as fit in `num_pieces`, the first ones as long as may be."""
    lengths = []
    for left in reversed(range(num_pieces)):
        lengths.append(min(max_length, num_tokens - left))
        num_tokens -= lengths[-1]
    return lengths
