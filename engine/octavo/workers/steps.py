"""A step on its way from rank 0 to the others, without what only rank 0 needs."""

from collections.abc import Sequence

from msgspec import Struct, msgpack

from octavo.messages import EngineRequest, Sampling
from octavo.scheduling.request import Admission, Piece, StateMove, Step, TableWrite

_CHEAPEST = Sampling(temperature=0, seed=0)


class _SentStep(Struct, array_like=True):
    pieces: list[tuple[int, int, int, Sequence[int] | None, bool, bool]]  # without requests
    admissions: list[Admission]
    table_writes: list[TableWrite]
    state_moves: dict[int, StateMove]


def encode_step(step: Step) -> bytes:
    pieces = [piece[1:] for piece in step.pieces]
    admissions = [each._replace(spec=_outline(each.spec), outputs=[]) for each in step.admissions]
    sent = _SentStep(pieces, admissions, step.table_writes, step.state_moves)
    return msgpack.encode(sent, enc_hook=list)  # for arrays of tokens


def _outline(spec: EngineRequest) -> EngineRequest:
    """A request for which the sampler computes the same logits, and does little else."""
    return EngineRequest(
        spec.id, [] if spec.prompt_logprobs is None else spec.prompt, 0, _CHEAPEST,
        logprobs=None if spec.logprobs is None else 0,
    )  # fmt: skip


class StepDecoder:
    """A request is sent once, with its admission."""

    def __init__(self) -> None:
        self._decode = msgpack.Decoder(_SentStep).decode
        self._specs: dict[int, EngineRequest] = {}  # by row

    def decode(self, message: bytes) -> Step:
        sent = self._decode(message)
        self._specs.update((admission.row, admission.spec) for admission in sent.admissions)
        pieces = [Piece(self._specs[piece[0]], *piece) for piece in sent.pieces]
        return Step(pieces, sent.admissions, sent.table_writes, sent.state_moves)
