"""Gigabytes of host memory that a GPU copies to and from at its full speed."""

import mmap
import weakref

import torch

from octavo.errors import StartupError


class PinnedMemory:
    """PyTorch's own pinned memory rounds a size up to a power of two, and is never given back."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        if device.type != "cuda":
            return
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.tensor[:: mmap.PAGESIZE] = 0  # The driver would fault the pages in on one thread.
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(self.tensor.data_ptr(), num_bytes, 0)
        if status != runtime.cudaError.success:
            raise StartupError(
                f"Cannot pin {num_bytes / 2**30:.2f} GiB of host memory "
                f"({runtime.cudaGetErrorString(status)}): free some, or ask for less."
            )
        weakref.finalize(self, _unpin, self.tensor, device).atexit = False


def _unpin(tensor: torch.Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
