"""What all schemes share: how they describe their tensors, and the packing of 4-bit codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, TypeVar

import msgspec
import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo_kernels import Format, Quantized

T = TypeVar("T")
Shape = tuple[int, ...]

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
EXPONENT_TYPES = ("U8", "F8_E8M0")
_HALF_TYPES: dict[str, Literal["float16", "bfloat16"]] = {"F16": "float16", "BF16": "bfloat16"}


class Entry(NamedTuple):
    """A tensor, as a file's header lists it."""

    path: Path
    key: str
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.key} is {self.dtype} {list(self.shape)}"


class Part(NamedTuple):
    """A tensor that goes with the codes. It may have any of these keys, types and shapes."""

    keys: Sequence[str]
    dtypes: Sequence[str]
    shapes: Sequence[Shape]
    optional: bool = False


class Layout(NamedTuple):
    name: str  # that the weight would have in floats
    shape: Shape
    parts: Mapping[str, Part]  # by role. "input_groups" gives each input's group, if scattered


class Scheme:
    """How one weight is stored."""

    # Whether weights come out as [out, in] even where the model's floats are stored as [in, out].
    is_oriented: ClassVar[bool] = False

    @property
    def format(self) -> Format:
        raise NotImplementedError

    @property
    def is_scattered(self) -> bool:
        """Whether the configuration says that a group's inputs are not neighbours."""
        return False

    def format_with(self, scales: Entry) -> Format:
        return self.format

    def layout(self, codes: Entry) -> Layout | None:
        """What goes with this tensor, or None if it is not this scheme's codes."""
        raise NotImplementedError

    def repack(
        self, tensors: Mapping[str, Tensor], format: Format, device: torch.device
    ) -> Quantized:
        """From "codes" and the layout's parts. Heavy work is done on `device`.

        It raises ValueError if their values contradict the configuration.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    bits: int
    group_size: int  # -1 or 0 for a whole row
    symmetric: bool

    def checked(self: Integers, method: str) -> Integers:
        if self.bits not in (4, 8):
            refuse(f"{method} in {self.bits} bits")
        if self.group_size not in (-1, 0):
            check_group_size(method, self.group_size)
        return self

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def format(self) -> Format:
        size = max(self.group_size, 0)
        return Format(
            "int4" if self.bits == 4 else "int8", size, "bfloat16" if size else "float32",
            has_zeros=not self.symmetric,
        )  # fmt: skip

    def format_with(self, scales: Entry) -> Format:
        """Scales keep their type, so that no weight changes."""
        if self.group_size <= 0:
            return self.format
        return replace(self.format, scale_type=_HALF_TYPES.get(scales.dtype, "float32"))

    def num_groups(self, width: int) -> int:
        return -(-width // self.group_size) if self.group_size > 0 else 1

    def fields(self, words: Tensor) -> Tensor:
        """The unsigned fields of int32 words, lowest first, as bytes."""
        packed = words.contiguous().view(torch.uint8)
        return nibbles(packed) if self.bits == 4 else packed

    def assemble(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, format: Format
    ) -> Quantized:
        """`codes` are packed along the inputs already."""
        if self.symmetric and zeros is not None:
            if (zeros != 1 << self.bits - 1).any():
                raise ValueError("is declared symmetric, but has zero points of its own")
            zeros = None
        shape = *codes.shape[:-1], self.num_groups(codes.size(-1) * format.codes_per_byte)
        scales = (scales.float() if format.scale_type == "float32" else scales).expand(shape)
        if zeros is not None:
            zeros = zeros.to(codes.device).expand(shape)
        return Quantized(codes, scales.to(codes.device), format, zeros)


Integers = TypeVar("Integers", bound=IntegerScheme)


def nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def one_for_each_matrix(outer: Sequence[int]) -> list[Shape]:
    """The shapes of a scale for a whole matrix, or for each of a stack of them."""
    return [(), (1,), (*outer,), (*outer, 1), (*outer, 1, 1)]


def as_floats(scales: Tensor) -> Tensor:
    """Scales of one byte are E8M0: the exponent of a float32."""
    if scales.element_size() > 1:
        return scales.float()
    return (scales.view(torch.uint8).int() << 23).view(torch.float32)


def check_group_size(method: str, size: int) -> None:
    if size < 16 or size.bit_count() != 1:
        refuse(f"{method} in groups of {size}")


def parse(method: str, config: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        refuse(f"{method} in a form that cannot be read ({error})")


def refuse(scheme: str) -> NoReturn:
    raise StartupError(
        f"The checkpoint is quantized with {scheme}, which Octavo does not support: "
        "choose one in a scheme that docs/quantization.md lists."
    )
