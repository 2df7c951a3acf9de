"""Random models made of pydantic's types."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import re
import uuid
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Discriminator, Field, Tag


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Point(NamedTuple):
    x: float
    label: str = ""


TWO_CHARACTERS = Annotated[str, Field(pattern=r"^[^\[\]]{2}$")]
KEYS = [str, Colour, Level, uuid.UUID, datetime.date, Literal["a", "b"], Path, TWO_CHARACTERS]
KEYS += [Annotated[str, Field(min_length=2, max_length=4)]]
HASHABLE = [*KEYS, int, bool, bytes, pydantic.UUID4, pydantic.UUID7, Literal[1, 2**63 - 1, None]]
# pydantic reads every value that fits the schema of one of these.
STRICT = [
    *HASHABLE,
    *(None, Any, pydantic.JsonValue, pydantic.FiniteFloat, pydantic.SecretStr, Point, Tree),
    *(datetime.time, pydantic.AwareDatetime, pydantic.Base64Bytes, pydantic.PositiveFloat),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyInterface),
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(gt=2**70)],
    Annotated[int, Field(multiple_of=7, ge=-50, lt=50)],
    Annotated[float, Field(gt=1e-9, lt=1e30)],
    Annotated[int | float, Field(gt=0)],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[dict[Colour, int], Field(min_length=2)],
    Annotated[set[Colour], Field(min_length=2)],
]
# These have rules that their schemas do not state.
LOOSE = [
    *(decimal.Decimal, fractions.Fraction, complex, re.Pattern, datetime.timedelta, dict[int, int]),
    *(pydantic.HttpUrl, pydantic.PostgresDsn, pydantic.EmailStr, pydantic.NameEmail),
    *(pydantic.FilePath, pydantic.ByteSize, pydantic.Json[int], ipaddress.IPv6Network),
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    Annotated[bytes, Field(min_length=2, max_length=3)],
    Annotated[Annotated[int, Tag("a")] | Annotated[float, Tag("b")], Discriminator(str)],
]


def random_type(rng, leaves, depth=0):
    def inner():
        return random_type(rng, leaves, depth + 1)

    makers = [
        lambda: list[inner()],
        lambda: deque[inner()],
        lambda: tuple[inner(), inner()],
        lambda: rng.choice([set, frozenset])[rng.choice(HASHABLE)],
        lambda: dict[rng.choice(KEYS), inner()],
        lambda: Annotated[inner(), ""] | inner(),
        lambda: random_model(rng, leaves, depth + 1),
    ]
    return rng.choice(makers)() if depth < 3 and rng.random() < 0.5 else rng.choice(leaves)


def random_model(rng, leaves, depth=0):
    fields = {
        f"field_{index}": (random_type(rng, leaves, depth), rng.choice([..., ..., None]))
        for index in range(rng.randint(1, 4))
    }
    config = {"extra": rng.choice(["forbid", "forbid", "ignore"])}
    return pydantic.create_model(f"Model{rng.getrandbits(32)}", __config__=config, **fields)
