"""A schema's grammar over single bytes, without a trial process or an engine."""

import json
import math

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from octavo.schemas.checks import Checks
from octavo.schemas.expansion import expand, placeholder
from octavo.schemas.grammar import Style

TOKENIZER = LLTokenizer("byte")
END = TOKENIZER.eos_token


class Language:
    def __init__(self, schema):
        grammar = expand(f"start: {placeholder(schema)}", Style())
        self.checks = Checks(grammar)
        options = '\n%llguidance {"no_forcing": true}'
        self._matcher = LLMatcher(TOKENIZER, grammar + options, log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def accepts(self, text):
        """By the grammar alone."""
        return self._after(text) is not None

    def allows(self, value):
        """By the grammar and then the check."""
        matcher = self._after(json.dumps(value, ensure_ascii=False))
        return matcher is not None and self._problem(matcher) is None

    def draw(self, rng):
        """A random answer, which closes its brackets ever sooner, and the check's verdict."""
        matcher, text = self._matcher.deep_copy(), bytearray()
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), (text, matcher.get_error())
            assert len(text) < 20_000
            closers = [byte for byte in [*b'"}],@', END] if byte in allowed]
            is_closing = closers and rng.random() < min(0.2 + len(text) / 500, 0.8)
            byte = rng.choice(closers if is_closing else allowed)
            matcher.consume_token(byte)
            text += b"" if byte == END else bytes([byte])
        return text.decode(), self._problem(matcher)

    def _after(self, text):
        matcher, data = self._matcher.deep_copy(), list(text.encode())
        is_whole = matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
        return matcher if is_whole else None

    def _problem(self, matcher):
        if not matcher.is_stopped():
            matcher.consume_token(END)
        return self.checks.problem(matcher.get_captures(), math.inf)
