"""Runs the tower, and keeps its latest features for the chunks that are still to come."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.messages import Image
from octavo.vision.towers import Tower

ASPECT_MARGIN = 1.25  # An image that is not square may round to this many times the tokens.
# Not cuDNN's, which builds a plan for each new size of image while all streams wait.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Encoder:
    def __init__(
        self,
        tower: Tower,
        dtype: torch.dtype,
        device: torch.device,
        max_tokens: int,
        largest: Image,
    ) -> None:
        """It keeps the features of `max_tokens`, which no single image exceeds."""
        self.tower, self.device, self.max_tokens = tower, device, max_tokens
        self._dtype, self._largest = dtype, largest
        self._kept: OrderedDict[tuple[bytes, str | None], Tensor] = OrderedDict()

    def features(self, image: Image, salt: str | None) -> Tensor:
        """[tokens, 1 + deeper layers, hidden size]. Clients with another `salt` share nothing."""
        kept, key = self._kept, (image.digest, salt)
        if key not in kept:
            kept[key] = self.encode(image)
        kept.move_to_end(key)
        while len(kept) > 1 and sum(map(len, kept.values())) > 2 * self.max_tokens:
            kept.popitem(last=False)
        return kept[key]

    def forget(self) -> None:
        self._kept.clear()

    def run_worst_case(self, max_num_tokens: int) -> int:
        """Encodes the largest image. Returns the bytes of the features that may lie beside it."""
        return 2 * (self.max_tokens + max_num_tokens) * self.encode(self._largest)[0].nbytes

    def encode(self, image: Image) -> Tensor:
        values = np.frombuffer(image.pixels, np.uint8).reshape(image.shape)
        pixels = torch.tensor(values, device=self.device).float()
        by_channel = torch.tensor([image.scales, image.shifts], device=self.device)
        scales, shifts = by_channel.view(2, 3, *[1] * (pixels.ndim - 2))
        pixels = pixels.mul_(scales).add_(shifts).to(self._dtype)
        with sdpa_kernel(_ATTENTION_KERNELS):
            return torch.stack(self.tower(pixels, image.grid), 1).to(self._dtype)
