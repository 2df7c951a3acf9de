"""What a model is given for one step."""

from typing import NamedTuple

from torch import Tensor

from octavo.layers.images import StepImages
from octavo_kernels import DeferredWrites, Drafts, PagedAttention, PagedBatch, StateBatch


class Batch(NamedTuple):
    """The tokens of all requests, packed, with the decodes first. All int32.

    There are min(tokens, max_num_seqs) sequences, of which the padding ones are empty.
    """

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    req_indexes: Tensor  # [tokens]: each one's request, by its place in the tables; -1 pads
    slot_mappings: tuple[Tensor, ...]  # for each table, [tokens]; -1 pads
    block_tables: tuple[Tensor, ...]  # each [requests, most blocks]
    paged: dict[tuple[PagedAttention, int], PagedBatch]  # by op and table
    decode_only: bool  # every sequence is a decode: one token and any drafts
    # These are empty unless the model keeps a state for each sequence.
    query_starts: Tensor  # [sequences + 1]: where each one's tokens begin
    state_sources: Tensor  # [sequences]: the state index to read; -1 is a fresh sequence
    state_targets: Tensor  # [sequences]: the one to write; if it differs, the source is untouched
    drafts: Drafts | None = None  # for those states, if the engine speculates
    deferred: DeferredWrites | None = None  # for layers that can leave them unwritten
    images: StepImages | None = None  # Such a step runs without a CUDA graph.

    @property
    def state_batch(self) -> StateBatch:
        indexes = self.state_sources, self.state_targets
        return StateBatch(self.query_starts, *indexes, self.decode_only, self.drafts)
