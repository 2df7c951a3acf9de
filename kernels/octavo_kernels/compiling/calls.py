"""A kernel's call as bytes, with as much of its tensors as Triton compiles for."""

from __future__ import annotations

import importlib
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class _Pointer:
    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return _Pointer, (value.dtype, value.data_ptr() % 16)
        return NotImplemented


def encode_call(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump((kernel.fn.__module__, kernel.fn.__name__, args, constants))
    return file.getvalue()


def compile_call(call: bytes) -> None:
    module, name, args, constants = pickle.loads(call)
    getattr(importlib.import_module(module), name).warmup(*args, grid=(1,), **constants)
