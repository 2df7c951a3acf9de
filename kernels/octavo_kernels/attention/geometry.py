"""The sizes that a paged attention op is built for."""

from dataclasses import dataclass, fields

import torch

from octavo_kernels.checks import FLOAT_TYPES
from octavo_kernels.launching import power_of_two

MAX_WIDTH = 256


@dataclass(frozen=True, kw_only=True)
class PagedGeometry:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    max_pages: int  # of one sequence
    max_batch: int  # sequences in one call
    dtype: torch.dtype

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(size := getattr(self, field.name), int) and size < 1:
                raise ValueError(f"{field.name} must be at least 1, not {size}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        for name in ("head_dim", "value_dim"):
            if (width := getattr(self, name)) > MAX_WIDTH:
                raise ValueError(f"{name} must be at most {MAX_WIDTH}, not {width}")
        if self.page_size != power_of_two(self.page_size):
            raise ValueError(f"page_size must be a power of two, not {self.page_size}")
        if self.dtype not in FLOAT_TYPES:
            raise ValueError(f"dtype must be bfloat16, float16 or float32, not {self.dtype}")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def padded_row_bytes(self) -> int:
        """One token's key or value in a tile, whichever is wider."""
        return padded_width(max(self.head_dim, self.value_dim)) * self.dtype.itemsize


def padded_width(width: int) -> int:
    """The size of a tile that holds `width` channels."""
    return max(power_of_two(width), 16)
