"""What passes into and out of the engine: token ids and numbers, never a request's text.

These are msgspec structs, so that they can cross a process boundary. The engine trusts them:
requests are validated before they get here.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from octavo.bans import Bans
from octavo.lora.adapter import Adapter

MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length", "abort", "error"]


def token_array(tokens: Iterable[int]) -> "array[int]":
    """Token ids in a tenth of a list's memory, which are copied, sent and hashed as bytes."""
    return array("I", tokens)


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a token is drawn, in order: bias, penalties, temperature, min-p, top-k, top-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None  # fits a signed 64-bit integer


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """Limits on which token may come next. See `octavo.constraints`."""

    min_tokens: int = 0
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] | None = None
    bans: Bans | None = None  # the model's own
    grammar: str | None = None  # in llguidance's Lark
    # With `think_end` the model may think first, and the grammar binds only what follows.
    think_start: int | None = None  # may come first; None if the prompt has opened the block
    think_end: list[int] | None = None
    other_think_ends: list[int] | None = None  # each of these tokens ends the block too
    think_gap: list[int] | None = None  # one of these may stand between `think_end` and the grammar
    thinking_token_budget: int | None = None  # then `think_end` is forced


class Image(Struct, frozen=True, array_like=True):
    """An image, resized and cut up as the model's tower takes it."""

    digest: bytes  # of all that the tower is given
    pixels: bytes  # uint8
    shape: tuple[int, ...]  # with the channels on its second axis
    grid: tuple[int, int]  # rows and columns, of tokens or of tiles
    scales: list[float]  # Each channel is multiplied by one of these, and then shifted.
    shifts: list[float]
    runs: list[tuple[int, int]] = []  # the ranges of the prompt that take its features

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]


class Pooling(Struct, frozen=True, array_like=True, gc=False):
    """What a pooling model must know of a prompt beside its tokens. Both are positions."""

    first_pooled: int = 0  # the tokens before it are an instruction, which is left out
    second_segment: int = 0  # where a pair's second token type begins; 0 if it has none


class EngineRequest(Struct, frozen=True, omit_defaults=True):
    """One sequence to continue. `n` choices are `n` requests, which share the prompt's blocks."""

    id: int  # unique among open requests
    prompt: Sequence[int]  # not empty; every id is in the vocabulary
    max_tokens: int  # may be 0; prompt plus this is at most `max_model_len`
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens too, unless ignored
    rules: TokenRules | None = None
    logprobs: int | None = None  # how many alternatives, 0 to MAX_LOGPROBS
    prompt_logprobs: int | None = None
    priority: int = 0  # lower goes first
    cache_salt: str | None = None
    group: int | None = None  # common to the choices of one client's request, if it has several
    images: list[Image] | None = None  # in the prompt's order
    pooling: Pooling = Pooling()
    adapter: Adapter | None = None

    @property
    def has_grammar(self) -> bool:
        return self.rules is not None and self.rules.grammar is not None


class Vocabulary(Struct, array_like=True, tag=True):
    """What the tokens spell. The engine must have it before the first request with a grammar."""

    tokenizer_json: str
    num_tokens: int
    end_token: int | None


class TokenLogprobs(Struct, array_like=True, gc=False):
    """One position's distribution, before bias, penalties and temperature."""

    logprob: float  # of the token that stands there
    rank: int  # of that token, from 1
    # The alternatives, most likely first. As lists they would take ten times the memory.
    packed_ids: bytes  # int32
    packed_logprobs: bytes  # float32

    @property
    def top_ids(self) -> list[int]:
        return array("i", self.packed_ids).tolist()

    @property
    def top_logprobs(self) -> list[float]:
        return array("f", self.packed_logprobs).tolist()


class Start(Struct, array_like=True, gc=False):
    """What is known once a request's prompt has been computed."""

    num_cached_tokens: int
    queued_s: float  # from `Engine.add` to its first step
    prompt_logprobs: list[TokenLogprobs] | None  # for prompt[1:]
    pooled: bytes | None = None  # a pooling model's whole answer, in float32


class Update(Struct, array_like=True, gc=False):
    """One step's news for one request. An aborted request gets no more of them."""

    request_id: int
    token: int | None  # None with `max_tokens` 0 or an error; a stop token is delivered
    finish_reason: FinishReason | None = None
    logprobs: TokenLogprobs | None = None
    start: Start | None = None  # on the first update, unless that is an error
    error: str | None = None
