"""The tensors in a checkpoint's files. Codes and their scales are read together, as one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError
from octavo_kernels import Format, Quantized
from octavo_kernels.dense.formats import FP8_BLOCK
from octavo_kernels.dense.quantized import Matrix

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_INTEGER_TYPES = ("I16", "I32", "I64")
_PACKED_TYPES = ("U8", "I8")
_MAPPED_BYTES = 256 << 20
REMEDY = "check that config.json belongs to these weights."


class _Entry(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.key} is {self.dtype} {list(self.shape)}"


class Stored(NamedTuple):
    values: _Entry
    scales: _Entry | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.values.shape
        if self.format is not Format.MXFP4:
            return shape
        if self.values.key.endswith("_blocks"):  # the bytes that share a scale are a dimension
            return *shape[:-2], 2 * math.prod(shape[-2:])
        return *shape[:-1], 2 * shape[-1]

    @property
    def format(self) -> Format | None:
        if self.scales is None:
            return None
        if self.values.dtype in _PACKED_TYPES:
            return Format.MXFP4
        by_block = len(self.scales.shape) == len(self.values.shape) and self.scales.shape[-1] > 1
        return Format.FP8_BLOCKS if by_block else Format.FP8_ROWS

    def check(self, shape: tuple[int, ...], floats: bool) -> None:
        types = _FLOAT_TYPES if floats else _INTEGER_TYPES
        if self.scales is None and floats and self.values.dtype == "F8_E4M3":
            raise StartupError(f"The tensor {self.values}, but has no scale: download it again.")
        if self.shape != shape or not (self.values.dtype in types or (floats and self.scales)):
            raise StartupError(
                f"The tensor {self.values}, where {'floats' if floats else 'integers'} "
                f"of shape {list(shape)} are expected: {REMEDY}"
            )
        if self.scales is not None and self.scale_grid is None:
            raise StartupError(
                f"The tensor {self.scales}, which is not a scale for each tensor, channel or block "
                f"of {list(shape)}: choose a checkpoint in a supported scheme."
            )

    @property
    def scale_grid(self) -> tuple[int, int] | None:
        """The rows and columns of one matrix's scales, if they are of a known kind."""
        assert self.scales is not None
        *outer, rows, width = self.shape
        if self.format is Format.MXFP4:
            grids = (
                []
                if width % Format.MXFP4.group_size
                else [(rows, width // Format.MXFP4.group_size)]
            )
            if self.scales.dtype not in ("U8", "F8_E8M0", *_FLOAT_TYPES):
                return None
        else:
            grids = [(1, 1), (rows, 1), (-(-rows // FP8_BLOCK), -(-width // FP8_BLOCK))]
        sizes = [size for size in self.scales.shape if size != 1]
        return next((g for g in grids if [n for n in (*outer, *g) if n != 1] == sizes), None)


class StoredTensors:
    """`by_name` is in the order of the files' bytes."""

    def __init__(self, files: Sequence[Path]) -> None:
        entries = {}
        for path in files:
            with _open(path) as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    entries[key] = _Entry(path, key, part.get_dtype(), tuple(part.get_shape()))
        self.by_name = _with_scales(entries)
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def rename(self, pattern: str, replacement: str) -> None:
        rule = re.compile(pattern)
        self.by_name = {rule.sub(replacement, name): each for name, each in self.by_name.items()}

    def read(self, name: str) -> Matrix:
        stored = self.by_name[name]
        if self._mapped_bytes >= _MAPPED_BYTES:
            self.close()
        values = self._read(stored.values)
        if stored.scales is None:
            return values
        grid, (*outer, rows, _) = stored.scale_grid, stored.shape
        assert grid is not None
        scales = _as_floats(self._read(stored.scales)).view(*outer, *grid)
        if stored.format is Format.MXFP4:
            exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
            return Quantized(values.view(torch.uint8).view(*outer, rows, -1), exponents)
        if grid[0] != rows:
            scales = scales.repeat_interleave(FP8_BLOCK if grid[0] > 1 else rows, -2)[..., :rows, :]
        return Quantized(values, scales)

    def close(self) -> None:
        """Unmap the files, so that the weights are never resident twice."""
        self._open_files.clear()
        self._mapped_bytes = 0

    def _read(self, entry: _Entry) -> Tensor:
        if entry.path not in self._open_files:
            self._open_files[entry.path] = _open(entry.path)
        tensor: Tensor = self._open_files[entry.path].get_tensor(entry.key)
        self._mapped_bytes += tensor.nbytes
        return tensor


def _with_scales(entries: dict[str, _Entry]) -> dict[str, Stored]:
    """gpt-oss's `x_blocks` and `x_scales` are listed as `x`."""
    tensors, paired = {}, set()
    for key, entry in entries.items():
        name, candidates = key, []
        if entry.dtype == "F8_E4M3":
            candidates = [f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('weight')}scale"]
        elif entry.dtype in _PACKED_TYPES and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            candidates = [f"{name}_scales"]
        elif entry.dtype in _PACKED_TYPES:
            candidates = [f"{key}_scale_inv", f"{key.removesuffix('weight')}scale"]
        found = [each for each in candidates if each in entries and len(entry.shape) > 1]
        tensors[name] = Stored(entry, entries[found[0]] if found else None)
        paired.update(found[:1])
    return {name: stored for name, stored in tensors.items() if name not in paired}


def _as_floats(scales: Tensor) -> Tensor:
    """Scales of one byte are ue8m0: the exponent of a float32."""
    if scales.element_size() > 1:
        return scales.float()
    return (scales.view(torch.uint8).int() << 23).view(torch.float32)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"{path} is cut off or damaged ({error}): delete it and download it again."
        ) from None
