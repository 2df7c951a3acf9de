"""Tensors in, tensors out. Each op runs a Triton kernel on a GPU and its PyTorch twin on a CPU.

The names listed here are the public ones.
"""

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.latent import rotate_and_quantize, rotate_and_store_latent
from octavo_kernels.attention.paged import PagedAttention, PagedBatch
from octavo_kernels.attention.plan import Chunk, SharedPrefix
from octavo_kernels.attention.qkv import rotate_and_store
from octavo_kernels.attention.split import split_qkv
from octavo_kernels.compressed.attention import compressed_attention, sparse_latent_attention
from octavo_kernels.compressed.compressor import Pending, compress
from octavo_kernels.compressed.grouped import grouped_linear, grouped_projection, quantize_q8_0
from octavo_kernels.compressed.indexer import choose_rows
from octavo_kernels.compressed.rounding import packed_row_bytes, round_for_indexer, unpack_rows
from octavo_kernels.compressed.rows import PagedRows, Ring, store_rows
from octavo_kernels.compressed.streams import HyperConnection, gather_streams, spread_streams
from octavo_kernels.dense.activation import activate
from octavo_kernels.dense.cpu import allocate_weight
from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.linear import linear
from octavo_kernels.dense.norm import Norm, add_normalized, normalize
from octavo_kernels.dense.quantized import Quantized, quickest_format
from octavo_kernels.experts.mix import mix_experts
from octavo_kernels.experts.route import Routing, route
from octavo_kernels.launching import batch_invariant, compile_only, overlapped_launches
from octavo_kernels.positions.frequencies import Frequencies, alibi_slopes
from octavo_kernels.positions.rope import RaggedPositions, apply_rope
from octavo_kernels.recurrent.batch import StateBatch
from octavo_kernels.recurrent.convolution import short_convolution
from octavo_kernels.recurrent.delta_rule import gated_delta_rule
from octavo_kernels.recurrent.gating import sigmoid_gate
from octavo_kernels.recurrent.heads import DeltaGates
from octavo_kernels.sampling.logprobs import top_logprobs
from octavo_kernels.varlen.attention import varlen_attention
from octavo_kernels.varlen.offsets import Offsets

__all__ = [
    "Chunk",
    "DeltaGates",
    "Format",
    "Frequencies",
    "HyperConnection",
    "Norm",
    "Offsets",
    "PagedAttention",
    "PagedBatch",
    "PagedGeometry",
    "PagedRows",
    "Pending",
    "Quantized",
    "RaggedPositions",
    "Ring",
    "Routing",
    "SharedPrefix",
    "StateBatch",
    "activate",
    "add_normalized",
    "alibi_slopes",
    "allocate_weight",
    "apply_rope",
    "batch_invariant",
    "choose_rows",
    "compile_only",
    "compress",
    "compressed_attention",
    "gated_delta_rule",
    "gather_streams",
    "grouped_linear",
    "grouped_projection",
    "linear",
    "mix_experts",
    "normalize",
    "overlapped_launches",
    "packed_row_bytes",
    "quantize_q8_0",
    "quickest_format",
    "rotate_and_quantize",
    "rotate_and_store",
    "rotate_and_store_latent",
    "round_for_indexer",
    "route",
    "short_convolution",
    "sigmoid_gate",
    "sparse_latent_attention",
    "split_qkv",
    "spread_streams",
    "store_rows",
    "top_logprobs",
    "unpack_rows",
    "varlen_attention",
]
