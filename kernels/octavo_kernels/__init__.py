"""Tensors in, tensors out. Each op runs a Triton kernel on a GPU and its PyTorch twin on a CPU.

`__all__` lists the public names. Those imported as themselves (`name as name`) exist for Octavo's
engine, which imports nothing deeper. They may change in any release.
"""

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.latent import rotate_and_quantize, rotate_and_store_latent
from octavo_kernels.attention.paged import PagedAttention, PagedBatch
from octavo_kernels.attention.plan import Chunk, SharedPrefix
from octavo_kernels.attention.qkv import rotate_and_store
from octavo_kernels.attention.split import split_qkv
from octavo_kernels.compiling.ahead import compile_helpers, compile_only
from octavo_kernels.compiling.helpers import Helpers as Helpers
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
from octavo_kernels.experts.mix import mix_experts, mix_projections
from octavo_kernels.experts.route import Routing, route
from octavo_kernels.launching import batch_invariant, overlapped_launches
from octavo_kernels.lora.expand import lora_expand
from octavo_kernels.lora.plan import NO_ADAPTER, LoraPlan
from octavo_kernels.lora.shrink import lora_shrink
from octavo_kernels.lora.weights import LoraWeights
from octavo_kernels.positions.frequencies import Frequencies, alibi_slopes
from octavo_kernels.positions.rope import RaggedPositions, apply_rope
from octavo_kernels.recurrent.batch import DeferredWrites, Drafts, StateBatch
from octavo_kernels.recurrent.convolution import short_convolution
from octavo_kernels.recurrent.delta_rule import draft_updates_shape, gated_delta_rule
from octavo_kernels.recurrent.fused_convolution import biased_convolution, gated_convolution
from octavo_kernels.recurrent.gating import sigmoid_gate
from octavo_kernels.recurrent.heads import DeltaGates
from octavo_kernels.recurrent.mamba.inputs import MambaGates
from octavo_kernels.recurrent.mamba.norm import gated_group_norm
from octavo_kernels.recurrent.mamba.scan import mamba_scan
from octavo_kernels.sampling.logprobs import top_logprobs
from octavo_kernels.varlen.attention import varlen_attention
from octavo_kernels.varlen.offsets import Offsets

# isort: split
# For the engine only.
from octavo_kernels.attention.merge import FEW_TOKENS as FEW_TOKENS
from octavo_kernels.compressed.attention import MAX_KEY_ONLY as MAX_KEY_ONLY
from octavo_kernels.compressed.attention import MAX_VALUE_DIM as MAX_VALUE_DIM
from octavo_kernels.compressed.indexer import MAX_INDEXER_SIZE as MAX_INDEXER_SIZE
from octavo_kernels.compressed.rounding import INDEXER_WIDTHS as INDEXER_WIDTHS
from octavo_kernels.compressed.streams import MAX_STREAMS as MAX_STREAMS
from octavo_kernels.dense.branches import add_branches as add_branches
from octavo_kernels.dense.cpu import Prepacked as Prepacked
from octavo_kernels.dense.cpu import prepack_weight as prepack_weight
from octavo_kernels.dense.formats import FP8_BLOCK as FP8_BLOCK
from octavo_kernels.dense.formats import NIBBLE_RUN as NIBBLE_RUN
from octavo_kernels.dense.linear import FUSED_ROW_COUNTS as FUSED_ROW_COUNTS
from octavo_kernels.dense.quantized import Matrix as Matrix
from octavo_kernels.dense.quantized import dequantized as dequantized
from octavo_kernels.launching import allocate_rows as allocate_rows
from octavo_kernels.launching import unchecked as unchecked
from octavo_kernels.lora.gemv import lora_gemv as lora_gemv
from octavo_kernels.lora.gemv import suits_lora_gemv as suits_lora_gemv
from octavo_kernels.positions.frequencies import yarn_magnitude as yarn_magnitude
from octavo_kernels.recurrent.delta_rule import MAX_DELTA_HEAD_DIM as MAX_DELTA_HEAD_DIM
from octavo_kernels.recurrent.mamba.scan import MAX_MAMBA_HEAD_DIM as MAX_MAMBA_HEAD_DIM
from octavo_kernels.recurrent.mamba.scan import MAX_MAMBA_STATE_DIM as MAX_MAMBA_STATE_DIM
from octavo_kernels.sampling import progress as progress
from octavo_kernels.sampling.accept import accept as accept
from octavo_kernels.sampling.inputs import NUM_INPUT_FIELDS as NUM_INPUT_FIELDS
from octavo_kernels.sampling.inputs import NUM_OUTLINE_FIELDS as NUM_OUTLINE_FIELDS
from octavo_kernels.sampling.inputs import prepare_inputs as prepare_inputs
from octavo_kernels.sampling.ngram import look_up_ngrams as look_up_ngrams
from octavo_kernels.sampling.sample import sample as sample
from octavo_kernels.sampling.settings import MAX_SEEN as MAX_SEEN
from octavo_kernels.sampling.settings import SETTINGS as SETTINGS
from octavo_kernels.sampling.settings import StepTokens as StepTokens

__all__ = [
    "NO_ADAPTER",
    "Chunk",
    "DeferredWrites",
    "DeltaGates",
    "Drafts",
    "Format",
    "Frequencies",
    "HyperConnection",
    "LoraPlan",
    "LoraWeights",
    "MambaGates",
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
    "biased_convolution",
    "choose_rows",
    "compile_helpers",
    "compile_only",
    "compress",
    "compressed_attention",
    "draft_updates_shape",
    "gated_convolution",
    "gated_delta_rule",
    "gated_group_norm",
    "gather_streams",
    "grouped_linear",
    "grouped_projection",
    "linear",
    "lora_expand",
    "lora_shrink",
    "mamba_scan",
    "mix_experts",
    "mix_projections",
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
