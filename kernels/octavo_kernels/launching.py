"""Decides between a kernel and its twin, and launches the kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
Diversion = Callable[[Any, tuple[Any, ...], dict[str, Any]], object]
_diversion: ContextVar[Diversion | None] = ContextVar("diversion", default=None)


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
    args = tuple([a.view(torch.uint8) if getattr(a, "dtype", None) is FP8 else a for a in args])
    if divert := _diversion.get():
        divert(kernel, args, constants)
    else:
        kernel.run(*args, grid=grid, warmup=False, **constants)


def overlapped_launches() -> AbstractContextManager[None]:
    """Let each kernel start, and fetch its weights, while the one before it still runs.

    This is CUDA's programmatic dependent launch (PDL), which kernels see as their `PDL` constant.
    The caller promises that no kernel in flight writes weights, biases, scales, adapters, angle
    tables, positions, slots, or a batch's lengths, rows or plans. Copies from the host are safe.
    Needs Hopper or later; elsewhere it changes nothing.
    """
    return _holding(_pdl, True)


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """On a GPU, `linear` gives a token the same bits whichever tokens are beside it."""
    return _holding(_invariant, enabled)


def unchecked(enabled: bool = True) -> AbstractContextManager[None]:
    """Ops skip most of their argument checks, which are a tenth of a small step on a CPU."""
    return _holding(_checked, not enabled)


def diverted(to: Diversion) -> AbstractContextManager[None]:
    """Nothing is launched. `to` gets each kernel, with its arguments and its constants."""
    return _holding(_diversion, to)


def is_checked() -> bool:
    return _checked.get()


def is_batch_invariant() -> bool:
    return _invariant.get()


@contextmanager
def _holding(setting: ContextVar[Any], value: Any) -> Iterator[None]:
    token = setting.set(value)
    try:
        yield
    finally:
        setting.reset(token)


def loads_together(num_warps: int = 4) -> dict[str, int]:
    """Launch options for a kernel that waits for memory's latency rather than its bandwidth.

    Without a limit on registers, ptxas saves them by waiting for each load before the next. This
    limit leaves room for three programs of four warps on an SM.
    """
    return {"num_warps": num_warps, "maxnreg": min(2048 // num_warps, 168)}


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
    num_rows, tile = shape[0], min(max(power_of_two(shape[0]), 16), 256)
    if num_rows % tile == 0:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((ceil_div(num_rows, tile) * tile, *shape[1:]), dtype=dtype)[:num_rows]
