"""What a model is given for one step."""

from typing import NamedTuple

from torch import Tensor

from octavo_kernels import PagedBatch


class Batch(NamedTuple):
    """The tokens of all requests, packed. The tensors are int32 [tokens]."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go; -1 for padding
    paged: PagedBatch
