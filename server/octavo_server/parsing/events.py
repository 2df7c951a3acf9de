"""What the parser reports. No event has empty text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # from 0 within the answer
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the JSON text of the latest call's arguments."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | Arguments
