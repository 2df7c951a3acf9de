"""What `LLM` returns, under vLLM's names, and how it is put together from the engine's updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.frontend.output.answer import Answer
from octavo.frontend.tokenizer import Tokenizer
from octavo.logs import logger
from octavo.messages import EngineRequest, Start, TokenLogprobs, Update
from octavo.sampling_params import SamplingParams


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # from 1
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # with the token that ended the answer
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each step, by token id
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: str | int | None = None  # the caller's stop string or token id that matched


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    finished: bool = True


def logprobs_by_id(
    token: int, found: TokenLogprobs, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    """The token that stands at a position, then the likeliest ones."""
    entries = {token: Logprob(found.logprob, found.rank)}
    for rank, (other, logprob) in enumerate(zip(found.top_ids, found.top_logprobs, strict=True), 1):
        entries.setdefault(other, Logprob(logprob, rank))
    if tokenizer:
        for other, entry in entries.items():
            entry.decoded_token = tokenizer.token_text(other)
    return entries


def prompt_logprobs_by_id(
    prompt: Sequence[int], found: list[TokenLogprobs], tokenizer: Tokenizer | None
) -> Iterator[dict[int, Logprob] | None]:
    yield None
    for token, each in zip(prompt[1:], found, strict=True):
        yield logprobs_by_id(token, each, tokenizer)


class OutputCollector:
    """Adds the next choice to `output`, and fills it in."""

    def __init__(
        self,
        output: RequestOutput,
        request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._output = output
        self._tokenizer = tokenizer if params.detokenize else None
        self._answer = Answer(request, params, tokenizer)
        self._pieces: list[str] = []
        self._choice = CompletionOutput(len(output.outputs), "", [])
        if params.logprobs is not None:
            self._choice.logprobs, self._choice.cumulative_logprob = [], 0.0
        output.outputs.append(self._choice)

    def push(self, update: Update) -> bool:
        """True when the choice is finished."""
        choice, answer = self._choice, self._answer
        if update.start and choice.index == 0:
            self._record_prompt(update.start)
        if (token := update.token) is not None:
            choice.token_ids.append(token)
            if update.logprobs and choice.logprobs is not None:
                choice.logprobs.append(logprobs_by_id(token, update.logprobs, self._tokenizer))
                so_far = choice.cumulative_logprob or 0.0
                choice.cumulative_logprob = so_far + update.logprobs.logprob
        if text := answer.push(update):
            self._pieces.append(text)
        if answer.finish_reason is None:
            return False
        if update.error:
            logger.warning("Request %s failed: %s", self._output.request_id, update.error)
        choice.text = "".join(self._pieces)
        choice.finish_reason, choice.stop_reason = answer.finish_reason, answer.stop_reason
        return True

    def _record_prompt(self, start: Start) -> None:
        output = self._output
        output.num_cached_tokens = start.num_cached_tokens
        if start.prompt_logprobs is not None:
            output.prompt_logprobs = list(
                prompt_logprobs_by_id(
                    output.prompt_token_ids, start.prompt_logprobs, self._tokenizer
                )
            )
