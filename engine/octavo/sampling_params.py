"""What a caller may ask of one generation. The names and defaults are vLLM's."""

import copy
from dataclasses import dataclass
from enum import Enum

from octavo.constraints import StructuredOutputsParams as StructuredOutputsParams


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what came since the output before
    FINAL_ONLY = 2  # everything, in a single output at the end


@dataclass(kw_only=True)
class SamplingParams:
    """Values are checked when a request is made from them; docs/python.md gives the ranges."""

    n: int = 1
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1 keeps what fits

    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # for vLLM's scripts; no space is ever added
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)
