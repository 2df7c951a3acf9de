"""Sends KV events over ZeroMQ as vLLM does, and replays recent ones to whoever missed them."""

import threading
import time
from collections import deque
from contextlib import ExitStack
from itertools import count
from queue import Empty, SimpleQueue

import msgspec
import zmq

from octavo.errors import StartupError
from octavo.kv_cache.events import Event
from octavo.kv_events_config import KVEventsConfig

_POLL_S = 0.1  # how long a request for a replay may go unnoticed
_END_OF_REPLAY = b"", (-1).to_bytes(8, signed=True), b""


class Publisher:
    """Its thread owns the sockets, so a step only puts events in a queue."""

    def __init__(self, config: KVEventsConfig, engine_index: int) -> None:
        self._index, self._topic = engine_index, config.topic.encode()
        self._queue: SimpleQueue[list[Event] | None] = SimpleQueue()
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps)
        self._numbers, self._replays = count(), None
        self.address, replay_address = config.addresses(engine_index)
        with ExitStack() as stack:
            context: zmq.Context[zmq.Socket] = stack.enter_context(zmq.Context())
            context.linger = 0
            self._socket = stack.enter_context(context.socket(zmq.PUB))
            self._socket.hwm = config.hwm
            _open(self._socket, self.address, config.binds)
            if replay_address:
                self._replays = stack.enter_context(context.socket(zmq.ROUTER))
                self._replays.hwm = config.buffer_steps + 1  # or it would drop part of a replay
                _open(self._replays, replay_address, binds=True)
            self._thread = threading.Thread(target=self._run, args=[stack.pop_all()], daemon=True)
        self._thread.start()

    def send(self, events: list[Event]) -> None:
        self._queue.put(events)

    def close(self) -> None:
        self._queue.put(None)
        if self._thread is not threading.current_thread():  # The collector may call this.
            self._thread.join()

    def _run(self, sockets: ExitStack) -> None:
        with sockets:
            while True:
                while self._replays and self._replays.poll(0):
                    self._replay(self._replays)
                try:
                    parts = [self._queue.get(timeout=_POLL_S if self._replays else None)]
                except Empty:
                    continue
                parts += [self._queue.get() for _ in range(self._queue.qsize())]
                if None in parts:
                    return
                self._publish([event for part in parts for event in part or ()])

    def _publish(self, events: list[Event]) -> None:
        number = next(self._numbers)
        payload = msgspec.msgpack.encode([time.time(), events, self._index])
        self._socket.send_multipart([self._topic, number.to_bytes(8), payload])
        if self._replays:
            self._recent.append((number, payload))

    def _replay(self, socket: zmq.Socket) -> None:
        match socket.recv_multipart():
            case [client, _, first]:
                for number, payload in self._recent:
                    if number >= int.from_bytes(first[-8:]):
                        frames = self._topic, number.to_bytes(8), payload
                        socket.send_multipart([client, b"", *frames])
                socket.send_multipart([client, b"", *_END_OF_REPLAY])


def _open(socket: zmq.Socket, address: str, binds: bool) -> None:
    socket.ipv6 = "[" in address
    try:
        (socket.bind if binds else socket.connect)(address)
    except zmq.ZMQError as error:
        raise StartupError(
            f"--kv-events-config cannot use {address!r} ({zmq.strerror(error.errno or 0)}): "
            "give another endpoint, such as tcp://*:5558."
        ) from None
