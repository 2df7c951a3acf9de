"""Refusals that every op shares. They name the argument and never read a GPU's memory."""

from functools import lru_cache

import torch
from torch import Tensor

from octavo_kernels.launching import is_checked

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_WINDOW = 2**30  # No sequence is longer, so from here on a window hides nothing.


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    dtype: torch.dtype,
    device: torch.device,
    *,
    strided_dims: int = 0,
) -> None:
    """None in `shape` is any size. All but the first `strided_dims` dimensions must be dense."""
    if not is_checked():
        return
    actual = tensor.shape
    if actual != shape and not _fits(actual, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise ValueError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")
    if strided_dims < len(actual) and not tensor.is_contiguous():
        dense_stride = 1
        for dim in reversed(range(strided_dims, tensor.ndim)):
            if tensor.size(dim) > 1 and tensor.stride(dim) != dense_stride:
                raise ValueError(f"{name} must be contiguous from dimension {strided_dims} on")
            dense_stride *= tensor.size(dim)


@lru_cache(1024)
def _fits(actual: torch.Size, shape: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, actual, strict=False)
    return len(actual) == len(shape) and all(want in (None, got) for want, got in pairs)


def check_starts(name: str, starts: list[int], num_tokens: int) -> None:
    """For the twins, which can read where each sequence of a packed batch begins."""
    if starts[0] != 0 or starts[-1] > num_tokens or starts != sorted(starts):
        raise ValueError(f"{name} must rise from 0 to at most the {num_tokens} tokens")


def check_activations(name: str, x: Tensor) -> None:
    """`x` is [tokens, width] in a supported type; its rows may be apart."""
    if x.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim != 2 or x.size(1) == 0 or (x.size(1) > 1 and x.stride(1) != 1):
        raise ValueError(f"{name} must be [tokens, width] with dense rows, not {list(x.shape)}")


def check_heads(name: str, x: Tensor) -> None:
    """`x` is [tokens, heads, width] in a supported type; its heads may be apart."""
    if x.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must be [tokens, heads, width], not {list(x.shape)}")
    check_tensor(name, x, x.shape, x.dtype, x.device, strided_dims=2)
