"""Decides between a kernel and its twin, and launches or compiles the kernel."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch

from octavo_kernels.fp8 import FP8
from octavo_kernels.gluon_names import has_gluon
from octavo_kernels.language import triton


class Gpu(NamedTuple):
    architecture: int  # 90 is Hopper
    num_sms: int

    @property
    def runs_hopper_kernels(self) -> bool:
        """Whether the Gluon kernels may be imported and launched."""
        return self.architecture == 90 and has_gluon()


_INTERPRETER = Gpu(architecture=80, num_sms=8)
_pdl: ContextVar[bool] = ContextVar("pdl", default=False)
_invariant: ContextVar[bool] = ContextVar("invariant", default=False)
_checked: ContextVar[bool] = ContextVar("checked", default=True)
_compiling: ContextVar[list[Any] | None] = ContextVar("compiling", default=None)


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """What the kernels would run on, or None where the twins run instead."""
    if device.type != "cuda":
        return _INTERPRETER if triton.knobs.runtime.interpret else None
    card = torch.cuda.get_device_properties(device)
    return Gpu(card.major * 10 + card.minor, card.multi_processor_count)


def launch(kernel: Any, gpu: Gpu, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    pdl = gpu.architecture >= 90 and _pdl.get()
    constants = {"PDL": pdl, "launch_pdl": pdl, "enable_fp_fusion": True} | constants
    args = tuple(map(_fp8_as_bytes, args))
    if (compiled := _compiling.get()) is not None:
        compiled.append(kernel.warmup(*args, grid=grid, **constants))
    else:
        kernel.run(*args, grid=grid, warmup=False, **constants)


def _fp8_as_bytes(arg: Any) -> Any:
    return arg.view(torch.uint8) if isinstance(arg, torch.Tensor) and arg.dtype == FP8 else arg


def overlapped_launches() -> AbstractContextManager[None]:
    """Let each kernel start, and fetch its weights, while the one before it still runs.

    This is CUDA's programmatic dependent launch (PDL), which kernels see as their `PDL` constant.
    The caller promises that no kernel in flight writes weights, biases, angle tables, positions,
    slots, or a batch's lengths, rows or plan. Copies from the host are safe. Needs Hopper or later;
    elsewhere it changes nothing.
    """
    return _holding(_pdl, True)


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """On a GPU, `linear` gives a token the same bits whichever tokens are beside it."""
    return _holding(_invariant, enabled)


def unchecked(enabled: bool = True) -> AbstractContextManager[None]:
    """The commonest ops skip their argument checks, which are a tenth of a small step on a CPU."""
    return _holding(_checked, not enabled)


def is_checked() -> bool:
    return _checked.get()


def is_batch_invariant() -> bool:
    return _invariant.get()


@contextmanager
def _holding(setting: ContextVar[bool], value: bool) -> Iterator[None]:
    token = setting.set(value)
    try:
        yield
    finally:
        setting.reset(token)


@contextmanager
def compile_only(num_threads: int | None = None) -> Iterator[None]:
    """Ops called inside compile their kernels in background threads, and compute nothing.

    On leaving, every kernel is loaded and ready to launch. By default each CPU gets a thread.
    """
    compiled: list[Any] = []
    token = _compiling.set(compiled)
    device = torch.cuda.current_device()
    try:
        with ThreadPoolExecutor(
            num_threads or os.cpu_count(), "compile", torch.cuda.set_device, (device,)
        ) as pool:
            with triton.AsyncCompileMode(pool):
                yield
            kernels = {
                k if isinstance(k, triton.compiler.CompiledKernel) else k.result() for k in compiled
            }
            # Triton builds each launcher with the C compiler, which is worth the threads. But it
            # loads them all under one module name, where threads would get each other's.
            # The class is private. Without it, the loop below builds them one by one.
            if build := getattr(triton.runtime.driver.active, "launcher_cls", None):
                list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))
        for kernel in kernels:
            _ = kernel.run
    finally:
        _compiling.reset(token)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def padded_width(width: int) -> int:
    """The size of a tile that holds `width` channels."""
    return max(power_of_two(width), 16)


def allocate_rows(
    like: torch.Tensor, *shape: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Unfilled, with spare rows behind it up to a whole tile of `linear`, which may read them.

    Hopper's copy engine is slower to make up a missing row than to read one.
    """
    tile = min(max(power_of_two(shape[0]), 16), 256)
    return like.new_empty(ceil_div(shape[0], tile) * tile, *shape[1:], dtype=dtype)[: shape[0]]
