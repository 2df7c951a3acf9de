"""What `LLM` and `AsyncLLM` return, under vLLM's names, and how it is put together from deltas."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

from octavo.frontend.frontend import Plan
from octavo.frontend.inputs.prompt import Prompt, unpack_prompt
from octavo.frontend.output.delta import Delta
from octavo.frontend.tokenizer import Tokenizer
from octavo.messages import TokenLogprobs
from octavo.sampling_params import RequestOutputKind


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
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: str | int | None = None  # the caller's stop string or token id that matched

    def finished(self) -> bool:
        return self.finish_reason is not None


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
    # Nothing has been found for a request that a pause ended before its first token.
    for token, each in zip(prompt[1:] if found else (), found, strict=True):
        yield logprobs_by_id(token, each, tokenizer)


class OutputCollector:
    """Gathers the deltas of one prompt's choices."""

    def __init__(
        self, request_id: str, prompt: Prompt, plan: Plan, tokenizer: Tokenizer | None
    ) -> None:
        content, tokens, params = unpack_prompt(prompt)[0], plan.requests[0].prompt, plan.params
        self._params, self._tokenizer = params, tokenizer if params.detokenize else None
        # The caller's own integers are much quicker to list than new ones.
        given = None if plan.requests[0].images else content
        token_ids = given[-len(tokens) :] if isinstance(given, list) else list(tokens)
        choices = [CompletionOutput(index, "", []) for index in range(params.n)]
        if params.logprobs is not None:
            for choice in choices:
                choice.logprobs, choice.cumulative_logprob = [], 0.0
        text = content if isinstance(content, str) else None
        self._output = RequestOutput(request_id, text, token_ids, None, choices)
        self._new_text: dict[int, list[str]] = {}  # of the choices that changed since `take`
        self._num_open = params.n

    @property
    def is_finished(self) -> bool:
        return not self._num_open

    def start(self, num_cached_tokens: int, scored: list[TokenLogprobs] | None) -> None:
        """What the first choice has learnt about the prompt."""
        output = self._output
        output.num_cached_tokens = num_cached_tokens
        if self._params.prompt_logprobs is not None:
            prompt = output.prompt_token_ids
            output.prompt_logprobs = [*prompt_logprobs_by_id(prompt, scored or [], self._tokenizer)]

    def add(self, delta: Delta) -> None:
        choice = self._output.outputs[delta.index]
        self._new_text.setdefault(delta.index, []).append(delta.text)
        if (token := delta.token) is not None:
            choice.token_ids.append(token)
            if delta.logprobs and choice.logprobs is not None:
                choice.logprobs.append(logprobs_by_id(token, delta.logprobs, self._tokenizer))
                so_far = choice.cumulative_logprob or 0.0
                choice.cumulative_logprob = so_far + delta.logprobs.logprob
        if delta.finish_reason:
            choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
            self._num_open -= 1

    def abort_unfinished(self) -> None:
        for choice in self._output.outputs:
            if not choice.finished():
                choice.finish_reason = "abort"
                self._new_text.setdefault(choice.index, [])
        self._num_open = 0

    def take(self) -> RequestOutput:
        """An output of the kind that was asked for. Later deltas leave it as it is."""
        output, new_text, self._new_text = self._output, self._new_text, {}
        for index, pieces in new_text.items():
            output.outputs[index].text += "".join(pieces)
        if self._params.output_kind == RequestOutputKind.DELTA:
            taken = [copy(output.outputs[index]) for index in sorted(new_text)]
            for index in new_text:
                choice = output.outputs[index]
                choice.text, choice.token_ids = "", []
                choice.logprobs = None if choice.logprobs is None else []
            scored, output.prompt_logprobs = output.prompt_logprobs, None
            return replace(output, prompt_logprobs=scored, outputs=taken, finished=self.is_finished)
        if self.is_finished:
            return output
        copies = [
            replace(each, token_ids=copy(each.token_ids), logprobs=copy(each.logprobs))
            for each in output.outputs
        ]
        return replace(output, outputs=copies, finished=False)
