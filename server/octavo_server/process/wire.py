"""The messages between the front end and the engine, in MessagePack over two one-way sockets."""

import zmq
from msgspec import Struct

from octavo.messages import EngineInfo, EngineRequest, EngineStats, Update


class Command(Struct, array_like=True):
    add: list[EngineRequest] = []
    abort: list[int] = []


class Started(Struct):
    """The engine's first message: `info`, or else why it could not start."""

    info: EngineInfo | None = None
    error: str | None = None


class Step(Struct, array_like=True, gc=False):
    updates: list[Update]
    stats: EngineStats


def open_sockets(folder: str, *, inbox: str, outbox: str) -> tuple[zmq.Socket, zmq.Socket]:
    """A socket to receive from and one to send to, inside a folder that only this user can enter.

    Sending never blocks or fails, even while the other side is not there.
    """
    context: zmq.Context[zmq.Socket] = zmq.Context.instance()
    receiver, sender = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    for socket in (receiver, sender):
        socket.hwm = 0
        socket.linger = 0
    receiver.bind(f"ipc://{folder}/{inbox}")
    sender.connect(f"ipc://{folder}/{outbox}")
    return receiver, sender
