"""Tensors in, tensors out. Each op runs a Triton kernel on a GPU and its PyTorch twin on a CPU."""

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.paged import PagedAttention, PagedBatch
from octavo_kernels.attention.plan import Chunk, SharedPrefix
from octavo_kernels.attention.qkv import rotate_and_store
from octavo_kernels.dense.activation import activate
from octavo_kernels.dense.linear import FUSED_ROW_COUNTS, allocate_weight, linear
from octavo_kernels.dense.norm import Norm, normalize
from octavo_kernels.launching import batch_invariant, compile_only, overlapped_launches
from octavo_kernels.sampling.logprobs import top_logprobs
from octavo_kernels.sampling.sample import sample
from octavo_kernels.sampling.settings import MAX_SEEN, SETTINGS

__all__ = [
    "FUSED_ROW_COUNTS",
    "MAX_SEEN",
    "SETTINGS",
    "Chunk",
    "Norm",
    "PagedAttention",
    "PagedBatch",
    "PagedGeometry",
    "SharedPrefix",
    "activate",
    "allocate_weight",
    "batch_invariant",
    "compile_only",
    "linear",
    "normalize",
    "overlapped_launches",
    "rotate_and_store",
    "sample",
    "top_logprobs",
]
