"""Turns tokens into text one at a time, never giving out part of a character."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from octavo.frontend.tokenizer import REPLACEMENT, Tokenizer

_MAX_CONTEXT = 8
# Each step decodes all held tokens again, so a long run of broken bytes is let go.
_MAX_HELD = 32


class Detokenizer:
    """`context` is the tokens that come before: they decide whether the text opens with a space."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._core = tokenizer.core
        self._held: list[int] = []
        self._stream = self._stream_after(context)

    def push(self, token: int) -> str:
        try:
            text = self._stream.step(self._core, token)
        except Exception:  # a stray byte changed how earlier bytes decode; it has no class
            self._held.append(token)
            return self.flush()
        if text is None:
            self._held.append(token)
            return self.flush() if len(self._held) >= _MAX_HELD else ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """The text of the held tokens, with U+FFFD for any unfinished character."""
        held, self._held = self._held, []
        if not held:
            return ""
        self._stream = self._stream_after(held)
        return b"".join(map(self._tokenizer.token_bytes, held)).decode(errors="replace")

    def _stream_after(self, context: Sequence[int]) -> DecodeStream:
        # A stream would give out its context again if that ended inside a character.
        for size in range(1, min(len(context), _MAX_CONTEXT) + 1):
            tail = list(context[-size:])
            text = self._tokenizer.decode(tail)
            if text and not text.endswith(REPLACEMENT):
                return DecodeStream(ids=tail, skip_special_tokens=False)
        return DecodeStream(skip_special_tokens=False)
