"""What the engine says about itself: its shape at the start, and its statistics after a step."""

from typing import NamedTuple

from msgspec import Struct

from octavo.lora.adapter import LoraTargets


class DraftStats(NamedTuple):
    """Totals since the start."""

    num_verified: int  # times that a request's step had drafts
    num_drafts: int
    num_accepted: tuple[int, ...]  # by the draft's position


class HostStats(NamedTuple):
    """Of the host tier: a gauge, then totals since the start."""

    usage: float  # 0 to 1
    hit_tokens: int
    stored_bytes: int
    loaded_bytes: int


class EngineStats(Struct, array_like=True, gc=False):
    """Three gauges, then totals since the start."""

    num_running: int = 0
    num_waiting: int = 0
    kv_usage: float = 0.0  # 0 to 1
    num_preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafts: DraftStats | None = None  # if the engine speculates
    host: HostStats | None = None


class EngineInfo(Struct, frozen=True):
    """What the engine settled on at start-up."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    block_size: int
    num_blocks: int
    max_drafts: int = 0  # that a request verifies in one step
    max_image_tokens: int = 0  # of one image; 0 if the engine takes none
    pooled_width: int = 0  # of the vector that it gives for a prompt; 0 if it generates tokens
    lora: LoraTargets | None = None  # if it takes adapters
