"""Answers made of blocks that open, grow and close in turn, as in Responses and Messages."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from octavo.dispatch.generation import Generation
from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import Arguments, CallStart, Content, Reasoning
from octavo_server.api.delta_log import DeltaLog
from octavo_server.api.lazy_json import json_pieces
from octavo_server.api.reply import Writer
from octavo_server.api.schema import ResponseModel
from octavo_server.api.sending import Json
from octavo_server.errors import ApiError


@dataclass
class Block:
    index: int
    opening: Reasoning | Content | CallStart  # tells its kind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def arguments_object(call: Block) -> Json:
    """For a protocol that has room only for an object. Unfinished or malformed text is empty."""
    try:
        return msgspec.json.decode(call.text, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {}


class BlockWriter(Writer):
    """A protocol supplies the events of each stage. `whole` is the answer that they built up."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.block: Block | None = None  # the one that is open

    def write_whole(self, deltas: DeltaLog) -> ResponseModel:
        for delta in deltas:
            list(self.events(delta))
        return self.whole()

    def write_events(self, deltas: list[Delta]) -> Iterator[bytes]:
        for delta in deltas:
            for event in self.events(delta):
                yield from self.encode(event)

    def write_ending(self, error: ApiError | None) -> Iterator[bytes]:
        for event in self.fail(error) if error else ():
            yield from self.encode(event)

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.start:
            yield from self.begin()
        for event in delta.events:
            block = self.block
            if not isinstance(event, Arguments) and (
                block is None
                or isinstance(event, CallStart)
                or type(event) is not type(block.opening)
            ):
                if block:
                    yield from self.close(block, is_whole=True)
                block = self.block = Block(block.index + 1 if block else 0, event)
                yield from self.open(block)
            if block and not isinstance(event, CallStart):
                block.pieces.append(event.text)
                yield from self.grow(block, event.text)
        if delta.finish_reason:
            if self.block:
                yield from self.close(
                    self.block, is_whole=delta.finish_reason not in ("length", "abort")
                )
            yield from self.end(delta)

    def encode(self, event: Json) -> Iterator[bytes]:
        yield b"event: %b\ndata: " % event["type"].encode()
        yield from json_pieces(event)
        yield b"\n\n"

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close(self, block: Block, is_whole: bool) -> Iterable[Json]: ...

    @abstractmethod
    def end(self, last: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> ResponseModel: ...
