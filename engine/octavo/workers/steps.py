"""A scheduler output on its way from rank 0 to the workers, without what only rank 0 needs."""

from collections.abc import Sequence

from msgspec import Struct, msgpack

from octavo.kv_cache.layout import StateMove, TableWrite
from octavo.messages import EngineRequest, Sampling
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput

_CHEAPEST = Sampling(temperature=0, seed=0)


class _SentStep(Struct, array_like=True):
    requests: list[tuple[int, int, int, Sequence[int] | None, bool, bool, int, int]]  # no specs
    new_requests: list[NewRequest]
    table_writes: list[TableWrite]
    state_moves: dict[int, StateMove]
    num_drafts: int
    num_proposed: int


def encode_step(scheduled: SchedulerOutput) -> bytes:
    requests = [each[1:] for each in scheduled.requests]
    new = [each._replace(spec=_outline(each.spec), outputs=[]) for each in scheduled.new_requests]
    return msgpack.encode(_SentStep(requests, new, *scheduled[2:]), enc_hook=list)  # for arrays


def _outline(spec: EngineRequest) -> EngineRequest:
    """A request for which the sampler computes the same logits, and does little else."""
    prompt = [] if spec.prompt_logprobs is None else spec.prompt
    logprobs = None if spec.logprobs is None else 0
    return EngineRequest(spec.id, prompt, 0, _CHEAPEST, logprobs=logprobs, images=spec.images)


class StepDecoder:
    """A request's spec is sent once, when it is admitted."""

    def __init__(self) -> None:
        self._decode = msgpack.Decoder(_SentStep).decode
        self._specs: dict[int, EngineRequest] = {}  # by request index

    def decode(self, message: bytes) -> SchedulerOutput:
        sent = self._decode(message)
        self._specs.update((new.req_index, new.spec) for new in sent.new_requests)
        requests = [ScheduledRequest(self._specs[each[0]], *each) for each in sent.requests]
        return SchedulerOutput(
            requests,
            sent.new_requests,
            sent.table_writes,
            sent.state_moves,
            sent.num_drafts,
            sent.num_proposed,
        )
