"""Made-up steps, to compile every kernel and to measure memory before the first request."""

from collections.abc import Callable
from typing import TypeVar

import torch

from octavo.messages import MAX_LOGPROBS, EngineRequest, Sampling
from octavo.models.base import CausalModel
from octavo.runner.model_runner import Runner
from octavo.runner.sampler import Masks
from octavo.scheduling.request import NO_BLOCK, Admission, Piece, StateMove, Step
from octavo.startup.memory import StepBytes
from octavo_kernels import FEW_TOKENS, FUSED_ROW_COUNTS

T = TypeVar("T")

_EVERY_OPTION = Sampling(top_k=1, top_p=0.5, presence_penalty=1.0, logit_bias={0: 1.0}, seed=0)


class Rehearsal:
    """Its steps use every option, and all their pieces read and write block 0 and state 0."""

    def __init__(
        self, runner: Runner, model: CausalModel, max_num_seqs: int, max_length: int
    ) -> None:
        self._runner, self._max_num_seqs, self._max_length = runner, max_num_seqs, max_length
        self._model = model

    def call_each_kernel(self) -> None:
        """Prefill attention comes first, being the slowest to compile."""
        most = self._runner.max_num_tokens
        # Attention merges few and many queries with different kernels.
        decode_only = [(count, count) for count in (2, min(self._max_num_seqs, 2 * FEW_TOKENS))]
        sizes = [(most, self._max_num_seqs), *decode_only, *((n, 1) for n in FUSED_ROW_COUNTS)]
        for num_tokens, num_pieces in sizes:
            step = self._step(min(num_tokens, most), num_pieces)
            self._runner.sampler.draw(self._runner.forward(step), self._masks(step))
        embedding = self._model.embedding
        for count in FUSED_ROW_COUNTS:
            self._runner.sampler.logits(embedding.new_zeros(count, embedding.size(1)))

    def measure_worst_step(self) -> StepBytes:
        """The graphs' own pool, and beside it the more that a forward pass or a draw can need."""
        step = self._step(self._runner.max_num_tokens, self._max_num_seqs)
        hidden, forward = _measured(lambda: self._runner.forward(step))
        _, draw = _measured(lambda: self._runner.sampler.draw(hidden, self._masks(step)))
        return StepBytes(*(one + max(one, other) for one, other in zip(forward, draw, strict=True)))

    def _step(self, num_tokens: int, num_pieces: int) -> Step:
        fewest = -(-num_tokens // self._max_length)
        num_pieces = min(max(num_pieces, fewest), self._max_num_seqs, num_tokens)
        step = Step()
        for row in range(num_pieces):
            prompt = [0] * min(self._max_length, num_tokens - (num_pieces - 1 - row))
            num_tokens -= len(prompt)
            sampling = Sampling(seed=0) if row else _EVERY_OPTION
            spec = EngineRequest(
                row, prompt, 1, sampling, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS
            )
            step.admissions.append(Admission(spec, row, []))
            step.pieces.append(Piece(spec, row, 0, len(prompt), prompt, True, True))
            step.state_moves[row] = StateMove(NO_BLOCK, 0)
        return step

    def _masks(self, step: Step) -> Masks:
        masks = self._runner.sampler.blank_masks([piece.row for piece in step.pieces])
        masks.bits.numpy().fill(-1)
        return masks


def _measured(work: Callable[[], T]) -> tuple[T, StepBytes]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    result = work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return result, StepBytes(
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
        torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved(),
    )
