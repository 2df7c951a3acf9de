"""The number formats in which weights are held."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from octavo_kernels import launching
from octavo_kernels.fp8 import FP8

FP8_BLOCK = 128
NIBBLE_RUN = 32  # interleaved 4-bit rows consist of whole runs of this many weights

_SCALE_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": FP8,
    "e8m0": torch.uint8,  # a float32's exponent
}


@dataclass(frozen=True)
class Format:
    """How a row of weights is held. A weight is `(code - zero) * scale * row_scale`.

    FP8 codes are E4M3 and FP4 codes E2M1. Integer codes are unsigned, and their zero is 8 or 128
    unless the format `has_zeros`. A byte holds two 4-bit codes, the first in its low half.
    """

    element: Literal["fp8", "fp4", "int8", "int4"]
    group_size: int = 0  # weights that share a scale and a zero: 0 for a row, or 16, 32, 64...
    scale_type: Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"] = "float32"
    has_zeros: bool = False
    has_row_scales: bool = False  # in float32, beside the groups' scales
    # Tokens may be rounded to FP8 too, each with a scale of its own, for FP8 tensor cores.
    fp8_inputs: bool = False
    # The order of 4-bit codes in which Hopper's tensor cores take them: each run of 32 is eight
    # 16-bit words, and word i holds codes i, i + 8, i + 16 and i + 24 from its low end.
    interleaved: bool = False

    FP8_ROWS: ClassVar[Format]
    FP8_BLOCKS: ClassVar[Format]
    MXFP4: ClassVar[Format]
    NVFP4: ClassVar[Format]

    def __post_init__(self) -> None:
        size, is_integer = self.group_size, self.element in ("int8", "int4")
        if not is_integer and self.element not in ("fp8", "fp4"):
            raise ValueError(f"element must be fp8, fp4, int8 or int4, not {self.element!r}")
        if self.scale_type not in _SCALE_DTYPES:
            raise ValueError(f"scale_type must be one of {', '.join(_SCALE_DTYPES)}")
        if size and (size < 16 or size != launching.power_of_two(size)):
            raise ValueError(f"group_size must be 0, or a power of two from 16 on, not {size}")
        if not size and (self.element == "fp4" or self.scale_type != "float32"):
            raise ValueError("group_size must not be 0 for FP4, or for scales other than float32")
        if self.has_row_scales and not size:
            raise ValueError("has_row_scales needs a group_size")
        if self.has_zeros and not is_integer:
            raise ValueError("has_zeros is for integers")
        if self.fp8_inputs and (self.element != "fp8" or size not in (0, FP8_BLOCK)):
            raise ValueError(f"fp8_inputs is for FP8, by row or in groups of {FP8_BLOCK}")
        if self.interleaved and self.codes_per_byte == 1:
            raise ValueError("interleaved is for 4-bit codes")

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.element in ("fp4", "int4") else 1

    def num_groups(self, width: int) -> int:
        """In a row of `width` weights. The last may be short."""
        return launching.ceil_div(width, self.group_size or width)

    def row_layout(self, width: int) -> dict[str, tuple[int, torch.dtype]]:
        """How many elements of which type each of `Quantized`'s tensors has for a row."""
        codes = FP8 if self.element == "fp8" else torch.uint8
        layout = {
            "codes": (width // self.codes_per_byte, codes),
            "scales": (self.num_groups(width), _SCALE_DTYPES[self.scale_type]),
        }
        if self.has_zeros:
            layout["zeros"] = (self.num_groups(width), torch.uint8)
        if self.has_row_scales:
            layout["row_scales"] = (1, torch.float32)
        return layout


Format.FP8_ROWS = Format("fp8")
Format.FP8_BLOCKS = Format("fp8", FP8_BLOCK)
Format.MXFP4 = Format("fp4", 32, "e8m0")
Format.NVFP4 = Format("fp4", 16, "e4m3", has_row_scales=True)
