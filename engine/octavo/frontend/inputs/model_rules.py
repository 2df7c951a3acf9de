"""Puts what a model's generation config forbids into every request."""

from collections.abc import Iterable

from msgspec.structs import replace

from octavo.bans import FORBIDDING_BIAS, Bans
from octavo.constraints.bitmask import mask_of
from octavo.frontend.inputs.generation_config import GenerationConfig
from octavo.messages import Sampling

# A bias forbids a few tokens more cheaply than a mask, which must be made anew for each step.
_MOST_BIASED = 64


class ModelRules:
    def __init__(
        self, config: GenerationConfig, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        def known(tokens: Iterable[int]) -> tuple[int, ...]:
            return tuple(token for token in tokens if 0 <= token < vocab_size)

        words = [tuple(word) for word in config.bad_words_ids if known(word) == tuple(word)]
        # As in transformers, a bad word cannot keep an answer from ending.
        lone = {word[0] for word in words if len(word) == 1} - end_tokens
        never = lone.union(known(config.suppress_tokens))
        is_masked = len(never) > _MOST_BIASED
        self._bias = {token: bias for (token,), bias in config.sequence_bias if known([token])}
        if not is_masked:
            self._bias |= dict.fromkeys(never, FORBIDDING_BIAS)
        # In transformers `min_new_tokens` replaces `min_length`. Any prompt meets a length of 1.
        min_length = 0 if config.min_new_tokens or config.min_length < 2 else config.min_length
        bans = Bans(
            always=mask_of(never, vocab_size).tobytes() if is_masked else b"",
            at_start=known(config.begin_suppress_tokens),
            sequences=tuple(word for word in words if len(word) > 1),
            ngram_size=config.no_repeat_ngram_size,
            min_length=min_length,
            end_tokens=known(end_tokens) if min_length else (),
        )
        self.bans = None if bans == Bans() else bans  # for `TokenRules`

    def biased(self, sampling: Sampling) -> Sampling:
        """With the model's biases added to the request's own."""
        if not self._bias:
            return sampling
        own = sampling.logit_bias or {}
        sums = {token: bias + own.get(token, 0) for token, bias in self._bias.items()}
        return replace(sampling, logit_bias=own | sums)
