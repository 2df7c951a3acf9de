"""The tensors in a checkpoint's files. Codes and all that goes with them are read as one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError
from octavo.loading.quantization import Quantization
from octavo.loading.schemes.base import FLOAT_TYPES, Entry, Layout, Scheme, nibbles, paired
from octavo_kernels import Format, Matrix

_INTEGER_TYPES = ("I16", "I32", "I64")
_MAPPED_BYTES = 256 << 20
_CPU = torch.device("cpu")
REMEDY = "check that config.json belongs to these weights."


class Stored(NamedTuple):
    values: Entry  # floats, or the codes of `scheme`
    shape: tuple[int, ...]
    scheme: Scheme | None = None
    parts: Mapping[str, Entry] = {}
    fault: str | None = None  # how the parts differ from the scheme's

    @property
    def format(self) -> Format | None:
        if self.scheme is None:
            return None
        return self.scheme.format if self.fault else self.scheme.format_with(self.parts["scales"])

    def check(self, shape: tuple[int, ...], floats: bool) -> None:
        if self.fault:
            raise StartupError(self.fault)
        types = FLOAT_TYPES if floats else _INTEGER_TYPES
        if self.shape != shape or not (self.values.dtype in types or (floats and self.scheme)):
            raise StartupError(
                f"The tensor {self.values}, where {'floats' if floats else 'integers'} "
                f"of shape {list(shape)} are expected: {REMEDY}"
            )


class StoredTensors:
    """`by_name` is in the order of the files' bytes."""

    def __init__(self, files: Sequence[Path], quantization: Quantization | None) -> None:
        entries = {}
        for path in files:
            with _open(path) as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    entries[key] = Entry(path, key, part.get_dtype(), tuple(part.get_shape()))
        self.by_name = _grouped(entries, quantization)
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def rename(self, pattern: str, replacement: str) -> None:
        rule = re.compile(pattern)
        self.by_name = {rule.sub(replacement, name): each for name, each in self.by_name.items()}

    def read(self, name: str, device: torch.device = _CPU) -> Matrix:
        """Its inputs are in `input_order`. It is on `device` only if it had to be repacked."""
        stored = self.by_name[name]
        if self._mapped_bytes >= _MAPPED_BYTES:
            self.close()
        values = self._read(stored.values)
        if stored.scheme is None or (format := stored.format) is None:
            return values
        tensors = {role: self._read(entry) for role, entry in stored.parts.items()}
        try:
            matrix = stored.scheme.repack(tensors | {"codes": values}, format, device)
        except ValueError as error:
            raise StartupError(f"The tensor {stored.values.key} {error}: {REMEDY}") from None
        if (order := self.input_order(name)) is not None:
            matrix = matrix.map(lambda part: part.to(device))
            codes, order = matrix.codes, order.to(device)
            is_packed = format.codes_per_byte == 2
            matrix.codes = paired(nibbles(codes)[..., order]) if is_packed else codes[..., order]
        return matrix

    def input_order(self, name: str) -> Tensor | None:
        """The order of inputs that makes each group a run, or None if they are in it already."""
        stored = self.by_name[name]
        if stored.fault or "input_groups" not in stored.parts:
            return None
        assert stored.format is not None
        if not (size := stored.format.group_size):
            return None
        groups = self._read(entry := stored.parts["input_groups"])
        runs = torch.arange(len(groups), dtype=groups.dtype) // size
        if torch.equal(groups, runs) or (groups == -1).all():  # compressed-tensors' unset value
            return None
        groups, order = groups.sort(stable=True)
        if not torch.equal(groups, runs):
            raise StartupError(f"{entry.key} does not put {size} inputs in each group: {REMEDY}")
        return order

    def close(self) -> None:
        """Unmap the files, so that the weights are never resident twice."""
        self._open_files.clear()
        self._mapped_bytes = 0

    def _read(self, entry: Entry) -> Tensor:
        if entry.path not in self._open_files:
            self._open_files[entry.path] = _open(entry.path)
        tensor: Tensor = self._open_files[entry.path].get_tensor(entry.key)
        self._mapped_bytes += tensor.nbytes
        return tensor


def _grouped(entries: Mapping[str, Entry], quantization: Quantization | None) -> dict[str, Stored]:
    """Codes are listed under the name that the weight would have in floats."""
    found = [_identified(entry, entries, quantization) for entry in entries.values()]
    claimed = {part.key for _, stored in found for part in stored.parts.values()}
    by_name: dict[str, Stored] = {}
    for name, stored in found:
        if stored.values.key not in claimed and by_name.setdefault(name, stored) is not stored:
            raise StartupError(
                f"The checkpoint holds {name} twice, as {by_name[name].values.key} and as "
                f"{stored.values.key}: remove the one that is stale."
            )
    return by_name


def _identified(
    entry: Entry, entries: Mapping[str, Entry], quantization: Quantization | None
) -> tuple[str, Stored]:
    """Only a declared scheme can claim a tensor, and the one declared for it is asked first."""
    if quantization is None or entry.dtype in FLOAT_TYPES or len(entry.shape) < 2:
        return entry.key, Stored(entry, entry.shape)
    claims = [
        (layout.name, _with_parts(entry, scheme, layout, entries))
        for scheme in quantization.schemes
        if (layout := scheme.layout(entry))
    ]
    if len(claims) > 1:
        declared = quantization.scheme_of(claims[0][0].removesuffix(".weight"))
        claims.sort(key=lambda claim: (bool(claim[1].fault), claim[1].scheme != declared))
    return claims[0] if claims else (entry.key, Stored(entry, entry.shape))


def _with_parts(
    codes: Entry, scheme: Scheme, layout: Layout, entries: Mapping[str, Entry]
) -> Stored:
    parts, fault = {}, None
    for role, part in layout.parts.items():
        if entry := next((entries[key] for key in part.keys if key in entries), None):
            parts[role] = entry
            if entry.dtype not in part.dtypes or entry.shape not in part.shapes:
                fault = fault or (
                    f"The tensor {entry}, where the declared quantization gives {part.dtypes[0]} "
                    f"{list(part.shapes[0])} to a weight of {list(layout.shape)}: {REMEDY}"
                )
        elif not part.optional:
            fault = fault or f"The tensor {codes}, but has no {part.keys[0]}: download it again."
    return Stored(codes, layout.shape, scheme, parts, fault)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"{path} is cut off or damaged ({error}): delete it and download it again."
        ) from None
