"""What the sampler drew, on its way from the device to the host."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.messages import TokenLogprobs
from octavo.runner.transfer import download
from octavo.scheduling.request import Piece
from octavo_kernels import top_logprobs


class StepResult(NamedTuple):
    tokens: list[tuple[int, int | None]]  # request id and token, None if the draw failed
    logprobs: dict[int, TokenLogprobs]
    prompt_logprobs: list[tuple[int, int, list[TokenLogprobs]]]  # request id, first index, entries


class Scores:
    """Logprobs. `counts` are the alternatives that each row asked for."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int]) -> None:
        self._counts = counts
        most = min(max(counts), logits.size(1))
        self._tensors = [download(tensor) for tensor in top_logprobs(logits, tokens, most)]

    def read(self) -> list[TokenLogprobs]:
        logprobs, ranks, top_ids = (tensor.numpy() for tensor in self._tensors)
        columns = self._counts, logprobs[:, 0].tolist(), ranks.tolist(), top_ids, logprobs[:, 1:]
        return [
            TokenLogprobs(logprob, rank, ids[:count].tobytes(), others[:count].tobytes())
            for count, logprob, rank, ids, others in zip(*columns, strict=True)
        ]


@dataclass
class Draws:
    pieces: list[Piece]
    drawn: Tensor | None = None
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)  # by request ids
    prompt_scores: list[tuple[int, int, Scores]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        rows = [piece.row for piece in self.pieces]
        drawn = [] if self.drawn is None else self.drawn.numpy()[rows].tolist()
        return StepResult(
            [
                (piece.spec.id, None if failed else token)
                for piece, (token, failed) in zip(self.pieces, drawn, strict=True)
            ],
            dict(
                pair for ids, scores in self.scores for pair in zip(ids, scores.read(), strict=True)
            ),
            [
                (request_id, start, scores.read())
                for request_id, start, scores in self.prompt_scores
            ],
        )
