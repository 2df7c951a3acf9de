"""What the parser reports. No event has empty text."""

from msgspec import Struct


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class Content(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int  # from 0 within the answer
    id: str
    name: str


class Arguments(Struct, frozen=True, gc=False):
    """A piece of the JSON text of the latest call's arguments."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | Arguments
