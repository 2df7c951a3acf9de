"""Copies between host and device that never make the host wait.

PyTorch keeps a pinned buffer until the copy that uses it has run.
"""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    target.copy_(_staged(array, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result may be read once the device has come this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def _staged(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    # PyTorch's own copy would wake its OpenMP threads, which then spin on the grammars' cores.
    staged = torch.empty_like(tensor, pin_memory=True)
    staged.numpy()[...] = array
    return staged
