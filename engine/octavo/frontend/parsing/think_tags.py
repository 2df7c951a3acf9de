"""The think block that may open an answer."""

import re
from typing import NamedTuple

from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.scanner import Reading

_LINE_BREAKS = re.compile(r"\n*")


class ThinkTags(NamedTuple):
    start: str
    end: str
    label: str = ""  # a word that follows `start`
    interruptions: tuple[str, ...] = ()  # markers of a call, which end the block too
    # Where the first token does not tell thinking from an answer, rules need the block opened in
    # the prompt. That is done after this ending, and the block comes nowhere else.
    follows: str = ""
    # Further pairs of tags. The prompt picks a pair, but a model may close the block with any.
    others: tuple[tuple[str, str], ...] = ()

    @property
    def markers(self) -> list[str]:
        return [self.start, self.end, *(tag for pair in self.others for tag in pair)]

    def picked_by(self, prompt: str) -> "ThinkTags":
        """With the pair that `prompt` ends in as `start` and `end`."""
        for start, end in self.others:
            if prompt.rstrip().endswith((start, end)):
                return self._replace(start=start, end=end, others=(self[:2], *self.others))
        return self

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start + self.label)

    def may_come_after(self, prompt: str) -> bool:
        if self.follows:
            return prompt.endswith((self.follows, self.start))
        return not prompt.rstrip().endswith(self.end)

    def read(self, reader: CallReader, is_open: bool) -> Reading[None]:
        scanner, answer = reader.scanner, reader.answer
        scanner.start_recording()
        yield from scanner.span(_LINE_BREAKS)
        has_start = yield from scanner.accept(self.start)
        skipped = scanner.stop_recording()
        if has_start:
            yield from scanner.accept(self.label)
        elif not is_open:
            (answer.content_between_calls if reader.tools else answer.content)(skipped)
            return
        yield from scanner.span(_LINE_BREAKS)
        ends = self.end, *(end for _, end in self.others)
        yield from scanner.until((*ends, *self.interruptions), answer.reasoning)
        answer.end_reasoning()
        yield from scanner.accept_any(ends)
        yield from scanner.span(_LINE_BREAKS)
