"""The sizes that a paged attention op is built for."""

from dataclasses import dataclass, fields
from functools import cached_property

import torch

from octavo_kernels.checks import FLOAT_TYPES
from octavo_kernels.fp8 import FP8
from octavo_kernels.launching import padded_width, power_of_two
from octavo_kernels.type_checks import check_fields

MAX_WIDTH = 512
_MAX_TAIL, _MAX_WIDE_GROUP = 128, 16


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
    pool_dtype: torch.dtype | None = None  # float8_e4m3fn, or by default `dtype`
    latent: bool = False  # MLA: there is one KV head, and a value is the start of its key
    max_queries: int = 1  # that a sequence decodes at once: its newest token and the drafts

    def __post_init__(self) -> None:
        check_fields(self)
        for field in fields(self):
            if type(size := getattr(self, field.name)) is int and size < 1:
                raise ValueError(f"{field.name} must be at least 1, not {size}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.latent and not (
            self.num_kv_heads == 1 and 0 < self.head_dim - self.value_dim <= _MAX_TAIL
        ):
            raise ValueError(
                f"latent needs one KV head, and a head_dim 1 to {_MAX_TAIL} above value_dim"
            )
        for name in ("value_dim",) if self.latent else ("head_dim", "value_dim"):
            if (width := getattr(self, name)) > MAX_WIDTH:
                raise ValueError(f"{name} must be at most {MAX_WIDTH}, not {width}")
        if self.page_size != power_of_two(self.page_size):
            raise ValueError(f"page_size must be a power of two, not {self.page_size}")
        if self.dtype not in FLOAT_TYPES:
            raise ValueError(f"dtype must be bfloat16, float16 or float32, not {self.dtype}")
        if self.pool_dtype not in (None, self.dtype, FP8):
            raise ValueError(f"pool_dtype must be dtype or float8_e4m3fn, not {self.pool_dtype}")

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.pool_dtype or self.dtype

    @property
    def page_bytes(self) -> int:
        """Of keys and values together."""
        width = self.head_dim + (0 if self.latent else self.value_dim)
        return self.page_size * self.num_kv_heads * width * self.stored_dtype.itemsize

    @cached_property
    def group(self) -> int:
        """The query heads that one program takes: a KV head's, unless they are many and wide."""
        heads = self.num_heads // self.num_kv_heads
        if self.num_kv_heads > 1 or self.value_dim <= 256:
            return heads
        return max(size for size in range(1, _MAX_WIDE_GROUP + 1) if heads % size == 0)

    @property
    def num_groups(self) -> int:
        return self.num_heads // self.group

    @property
    def padded_row_bytes(self) -> int:
        """One token's key or value in a tile, whichever is wider."""
        width = self.value_dim if self.latent else max(self.head_dim, self.value_dim)
        return padded_width(width) * self.dtype.itemsize
