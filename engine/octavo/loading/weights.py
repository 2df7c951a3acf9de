"""A model's weights: layers say which checkpoint tensors they want and where those go."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError
from octavo_kernels import allocate_weight

# Older checkpoints store masks and angles that are not learned.
_NOT_WEIGHTS = re.compile(r"\.(rotary_emb\.\w+|attention\.(masked_)?bias)$")
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_MAPPED_BYTES = 256 << 20


class _Slot(NamedTuple):
    shape: tuple[int, ...]  # in the checkpoint
    target: Tensor  # a view of equally many elements, in the checkpoint's order


class Weights:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._slots: dict[str, _Slot] = {}
        self._unused: set[str] = set()

    @property
    def num_bytes(self) -> int:
        return sum(slot.target.nbytes for slot in self._slots.values())

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def matrix(self, out_width: int, in_width: int) -> Tensor:
        return allocate_weight(out_width, in_width, self.dtype, self.device)

    def want(self, name: str, *shape: int, into: Tensor | None = None) -> Tensor:
        """The tensor that the checkpoint's `name` will be copied to."""
        target = self.empty(*shape) if into is None else into
        self._slots[name] = _Slot(shape, target)
        return target

    def allow_unused(self, name: str) -> None:
        self._unused.add(name)

    def fill_randomly(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed % 2**64)
        for slot in self._slots.values():
            slot.target.uniform_(-1e-3, 1e-3, generator=generator)

    def load(self, files: list[Path]) -> None:
        names_in = {path: self._check_file(path) for path in files}
        if missing := self._slots.keys() - {name for names in names_in.values() for name in names}:
            raise StartupError(
                f"The checkpoint lacks the tensor {min(missing)} ({len(missing)} missing in all): "
                "download it again, or check that config.json belongs to it."
            )
        columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True)
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task("", total=self.num_bytes)
            for path, names in names_in.items():
                while names:
                    # Closing the file unmaps it, so the weights are never resident twice.
                    with _open(path) as file:
                        mapped = 0
                        while names and mapped < _MAPPED_BYTES:
                            target = self._slots[name := names.pop()].target
                            target.copy_(file.get_tensor(name).view(target.shape))
                            mapped += target.nbytes
                            progress.advance(task, target.nbytes)

    def _check_file(self, path: Path) -> list[str]:
        """The wanted tensors in a file, last first."""
        remedy = "check that config.json belongs to these weights."
        wanted = []
        with _open(path) as file:
            for name in reversed(file.offset_keys()):
                if name not in self._slots:
                    if name in self._unused or _NOT_WEIGHTS.search(name):
                        continue
                    raise StartupError(f"{path.name} holds the unexpected tensor {name}: {remedy}")
                stored, shape = file.get_slice(name), list(self._slots[name].shape)
                if stored.get_shape() != shape or stored.get_dtype() not in _FLOAT_TYPES:
                    raise StartupError(
                        f"The tensor {name} is {stored.get_dtype()} {stored.get_shape()}, "
                        f"where floats of shape {shape} are expected: {remedy}"
                    )
                wanted.append(name)
        return wanted


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"{path} is cut off or damaged ({error}): delete it and download it again."
        ) from None
