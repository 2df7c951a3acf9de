"""What the engine chooses where the user does not."""

import os
import shutil
import sysconfig
from pathlib import Path

import psutil
import torch

from octavo.cgroups import usable_cpus
from octavo.errors import StartupError
from octavo.options import DTYPES, EngineOptions


def choose_device(options: EngineOptions, rank: int = 0) -> torch.device:
    """With several ranks, each makes the GPU of its number the current one."""
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError("PyTorch sees no CUDA GPU: check the driver, or pass --device cpu.")
    if options.data_parallel_rank == 0:  # the others see only their own
        _check_gpu_count(options)
    if options.tensor_parallel_size > 1:
        torch.cuda.set_device(rank)
    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(
            f"{torch.cuda.get_device_name()} is older than Ampere, which the kernels need: "
            "pass --device cpu."
        )
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if (
        not has_compiler
        or not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    ):
        raise StartupError(
            "Triton needs a C compiler and Python's headers: install gcc and python3-dev, "
            "or pass --device cpu."
        )
    return torch.device("cuda", torch.cuda.current_device())


def _check_gpu_count(options: EngineOptions) -> None:
    if (count := torch.cuda.device_count()) < options.num_devices:
        sizes = {"data": options.data_parallel_size, "tensor": options.tensor_parallel_size}
        flags = " with ".join(f"--{kind}-parallel-size {n}" for kind, n in sizes.items() if n > 1)
        raise StartupError(
            f"{flags} needs {options.num_devices} GPUs, and PyTorch sees {count}: "
            "lower it, or check CUDA_VISIBLE_DEVICES."
        )


def choose_dtype(name: str, stored: str | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, DTYPES[name])
        return dtype
    if device.type == "cuda":
        return torch.float16 if stored == "float16" else torch.bfloat16
    # Without instructions for it, bfloat16 is several times slower than float32.
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # it is private
    return torch.bfloat16 if stored == "bfloat16" and has_bfloat16() else torch.float32


def choose_num_threads(num_ranks: int) -> int:
    """PyTorch counts the machine's cores, whatever a container's quota is.

    The ranks of all engines divide them.
    """
    if num_ranks == 1 and os.environ.get("OMP_NUM_THREADS"):
        return torch.get_num_threads()
    cpus = usable_cpus()
    if num_ranks > 1:
        cpus = min(cpus, psutil.cpu_count(logical=False) or 1) // num_ranks
    return min(torch.get_num_threads(), max(cpus, 1))


def choose_batch_limits(
    options: EngineOptions, device: torch.device, max_length: int
) -> tuple[int, int]:
    """The most sequences and the most tokens in one step."""
    if device.type == "cpu":
        num_seqs, num_tokens = 64, 512
    elif torch.cuda.get_device_properties(device).total_memory >= 70 << 30:
        num_seqs, num_tokens = 512, 8192
    else:
        num_seqs, num_tokens = 256, 2048
    num_seqs = options.max_num_seqs or num_seqs
    num_tokens = options.max_num_batched_tokens or max(num_tokens, num_seqs)
    return min(num_seqs, num_tokens), min(num_tokens, num_seqs * max_length)
