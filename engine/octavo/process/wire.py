"""The messages between the front end and the engine, in MessagePack over two one-way sockets."""

import zmq
from msgspec import Struct
from msgspec.structs import replace

from octavo.control.calls import Call, Outcome
from octavo.lora.adapter import Adapter
from octavo.messages import EngineRequest, Pooling, Update, Vocabulary, token_array
from octavo.reports import EngineInfo, EngineStats


class Add(Struct, array_like=True, tag=True):
    """One job's requests. What they share goes once, or a large `n` would multiply it in memory."""

    shared: EngineRequest
    prompts: list[bytes]  # the memory of each `token_array`
    choices: list[tuple[int, int, int | None]]  # id, max_tokens, seed; as many for each prompt
    poolings: list[Pooling]  # of each prompt

    @classmethod
    def pack(cls, requests: list[EngineRequest], n: int) -> "Add":
        return cls(
            replace(requests[0], prompt=[]),
            [token_array(each.prompt).tobytes() for each in requests[::n]],
            [(each.id, each.max_tokens, each.sampling.seed) for each in requests],
            [each.pooling for each in requests[::n]],
        )

    def unpack(self) -> list[EngineRequest]:
        n = len(self.choices) // len(self.prompts)
        prompts = [token_array(each) for each in self.prompts]
        group = self.shared.id if len(self.choices) > 1 else None
        return [
            replace(
                self.shared,
                id=request_id,
                prompt=prompts[index // n],
                max_tokens=max_tokens,
                sampling=replace(self.shared.sampling, seed=seed),
                prompt_logprobs=None if index % n else self.shared.prompt_logprobs,
                group=group,
                pooling=self.poolings[index // n],
            )
            for index, (request_id, max_tokens, seed) in enumerate(self.choices)
        ]


class Abort(Struct, array_like=True, tag=True):
    request_ids: list[int]


class Pause(Struct, array_like=True, tag=True):
    request_ids: list[int]


class Resume(Struct, array_like=True, tag=True):
    request_ids: list[int]


class Ping(Struct, array_like=True, tag=True):
    """Asks an idle engine for a `Step`, although there is no news."""


class DropAdapter(Struct, array_like=True, tag=True):
    """An `Adapter` is sent whole only once, and kept until this. In an `Add` it has no modules."""

    id: int


Command = Add | Abort | Pause | Resume | Ping | Vocabulary | Adapter | DropAdapter | Call


class Started(Struct):
    """The engine's first message: `info`, or else why it could not start."""

    info: EngineInfo | None = None
    error: str | None = None


class Step(Struct, array_like=True, gc=False):
    updates: list[Update]
    stats: EngineStats
    outcome: Outcome | None = None  # of the oldest call that has had none


def open_sockets(folder: str, *, inbox: str, outbox: str) -> tuple[zmq.Socket, zmq.Socket]:
    """A socket to receive from and one to send to, inside a folder that only this user can enter.

    Sending never blocks or fails, even while the other side is not there.
    """
    context: zmq.Context[zmq.Socket] = zmq.Context.instance()
    receiver, sender = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    for socket in (receiver, sender):
        socket.hwm = 0
        socket.linger = 0
    sender.reconnect_ivl = 5  # in ms: the engine waits for this connection before it loads
    receiver.bind(f"ipc://{folder}/{inbox}")
    sender.connect(f"ipc://{folder}/{outbox}")
    return receiver, sender
