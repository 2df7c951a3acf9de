"""Turns one choice's updates into deltas."""

from collections.abc import Callable

from octavo.frontend.output.answer import Answer
from octavo.frontend.output.delta import Delta, FinishReason
from octavo.frontend.parsing import AnswerParser, Event
from octavo.frontend.tokenizer import Tokenizer
from octavo.messages import EngineRequest, Update
from octavo.sampling_params import SamplingParams


class Choice:
    """It must not point back to its owner: a cycle would keep prompts in memory."""

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        make_parser: Callable[[], AnswerParser] | None = None,
    ) -> None:
        self.index, self.request = index, request
        self._parser = make_parser() if make_parser else None
        kept_ids = self._parser.special_token_ids if self._parser else frozenset()
        self.answer = Answer(request, params, tokenizer, kept_ids)

    def push(self, update: Update) -> Delta:
        answer, parser = self.answer, self._parser
        offset = answer.num_chars
        text = answer.push(update)
        events: list[Event] | tuple[()] = ()
        finish_reason: FinishReason | None = answer.finish_reason
        if parser:
            events = parser.feed(text)
            if finish_reason:
                events += parser.finish()
                if parser.is_cut_short and finish_reason != "abort":
                    finish_reason = "length"
                elif parser.num_calls and finish_reason == "stop":
                    finish_reason = "tool_calls"
        return Delta(
            self.index,
            update.token,
            text,
            events,
            offset,
            update.logprobs,
            update.start,
            finish_reason,
            answer.stop_reason,
        )
