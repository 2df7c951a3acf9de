"""Bounds the code that oneDNN keeps for a CPU's matrix products."""

import torch

from octavo.guest import default_environment
from octavo_kernels import linear, prepack_weight

# A step of a dense model has about five shapes.
_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}


def limit_onednn_caches() -> None:
    """oneDNN keeps 0.5 MiB of code for each shape of product, which differs with the token count.

    It and PyTorch's wrapper each hold 1,024 by default. They read their limits once, at their first
    product, so the variables need to be set only while a small one is computed.
    """
    with default_environment(_CAPACITIES):
        weight = torch.full((16, 16), 0.1, dtype=torch.float32)  # float16 cannot hold it
        linear(weight[:2], prepack_weight(weight))
