"""A step or a call on its way from rank 0 to the workers, without what only rank 0 needs."""

from collections.abc import Sequence
from typing import cast

from msgspec import Struct, msgpack
from msgspec.structs import replace

from octavo.control.calls import LoadWeights, RankCall
from octavo.kv_cache.layout import Copies, StateMove, TableWrite
from octavo.lora.adapter import Adapter
from octavo.messages import EngineRequest, Image, Sampling
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput

_CHEAPEST = Sampling(temperature=0, seed=0)


class _SentStep(Struct, array_like=True, tag=True):
    requests: list[tuple[int, int, int, Sequence[int] | None, bool, bool, int, int]]  # no specs
    new_requests: list[NewRequest]
    table_writes: list[TableWrite]
    state_moves: dict[int, StateMove]
    copies: Copies | None
    num_drafts: int
    num_proposed: int
    adapter_loads: Sequence[tuple[int, Adapter]]
    pixels: dict[bytes, bytes]  # by digest, or a large `n` would multiply them


def encode_step(scheduled: SchedulerOutput) -> bytes:
    requests = [each[1:] for each in scheduled.requests]
    new = [each._replace(spec=_outline(each.spec), outputs=[]) for each in scheduled.new_requests]
    starts = {each.req_index: each.start for each in scheduled.requests} if new else {}
    pixels = {
        image.digest: image.pixels
        for each in scheduled.new_requests
        for image in each.spec.images or ()
        if image.end > starts[each.req_index]  # The others are in the prefix cache.
    }
    sent = _SentStep(requests, new, *scheduled[2:], pixels)
    return msgpack.encode(sent, enc_hook=list)  # for arrays


def encode_call(call: RankCall) -> bytes:
    return msgpack.encode(call.packed() if isinstance(call, LoadWeights) else call)


def _outline(spec: EngineRequest) -> EngineRequest:
    """A request for which the sampler computes the same logits, and does little else."""
    prompt = [] if spec.prompt_logprobs is None else spec.prompt
    logprobs = None if spec.logprobs is None else 0
    return EngineRequest(spec.id, prompt, 0, _CHEAPEST, logprobs=logprobs, images=_images(spec, {}))


def _images(spec: EngineRequest, pixels: dict[bytes, bytes]) -> list[Image] | None:
    """Each with the `pixels` of its digest, or with none."""
    return spec.images and [replace(x, pixels=pixels.get(x.digest, b"")) for x in spec.images]


class StepDecoder:
    """A request's spec is sent once, when it is admitted."""

    def __init__(self) -> None:
        self._decode = msgpack.Decoder(_SentStep | RankCall).decode
        self._specs: dict[int, EngineRequest] = {}  # by request index

    def decode(self, message: bytes) -> SchedulerOutput | RankCall:
        if not isinstance(sent := self._decode(message), _SentStep):
            return cast(RankCall, sent)
        for new in sent.new_requests:
            self._specs[new.req_index] = replace(new.spec, images=_images(new.spec, sent.pixels))
        requests = [ScheduledRequest(self._specs[each[0]], *each) for each in sent.requests]
        for each in requests:
            if each.spec.images and each.samples:  # Its prompt is done after this step.
                self._specs[each.req_index] = replace(each.spec, images=None)
        return SchedulerOutput(
            requests,
            sent.new_requests,
            sent.table_writes,
            sent.state_moves,
            sent.copies,
            sent.num_drafts,
            sent.num_proposed,
            sent.adapter_loads,
        )
