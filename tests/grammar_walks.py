"""A small tokenizer, and a stand-in for a model that draws random tokens from the masks."""

import random
from collections.abc import Iterable

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from octavo.constraints import Constraint, ConstraintManager
from octavo.frontend.tokenizer import Tokenizer as TextTokenizer
from octavo.messages import EngineRequest, TokenRules

SPECIAL = ["<|end|>", "<|turn|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END, TURN = 0, 1

_CORPUS = [
    '{"name": "weather", "arguments": {"city": "Zürich", "days": 12, "ok": true, "x": [null]}}',
    "<function=weather>\n<parameter=city>\nhello world\n</parameter>\n</function>\n\n",
    "hello world, the answer is yes or no or maybe\n\n",
]


def make_tokenizer(
    special: Iterable[str] = SPECIAL, added: Iterable[str] = ADDED
) -> PreTrainedTokenizerFast:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_CORPUS, trainer)
    bpe.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=SPECIAL[END])


class Walker:
    """By default the model has more tokens than its tokenizer, and not a whole number of words."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocab_size: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size or (len(tokenizer) // 32 + 2) * 32 + 5
        self.factory = ConstraintManager(self.vocab_size)
        self.factory.use_vocabulary(TextTokenizer(tokenizer).vocabulary)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def token(self, text: str) -> int:
        (token,) = self.encode(text)
        return token

    def request(self, rules: TokenRules, stop: Iterable[int] = (END,), group=None) -> EngineRequest:
        stop = frozenset(stop)
        return EngineRequest(0, [END], 10_000, stop_token_ids=stop, rules=rules, group=group)

    def start(self, rules: TokenRules, stop: Iterable[int] = (END,), group=None) -> Constraint:
        return self.factory.prepare(self.request(rules, stop, group)).result()

    def advance(self, constraint: Constraint, token: int) -> None:
        self.factory.advance([(constraint, token)])

    def masks(self, constraints: list[Constraint]) -> np.ndarray:
        """Filled over rubbish, as a reused buffer holds."""
        bits = np.full((len(constraints), -(-self.vocab_size // 32)), 0x55555555, np.int32)
        self.factory.fill_masks(constraints, bits)
        return bits

    def allowed(self, constraint: Constraint) -> set[int]:
        return tokens_of(self.masks([constraint])[0])

    def accepts(self, grammar: str, text: str) -> bool:
        constraint = self.start(TokenRules(grammar=grammar))
        for token in self.encode(text):
            if constraint.is_complete:
                return False
            self.advance(constraint, token)
        return not constraint.error and END in self.allowed(constraint)

    def finish(self, grammar: str, text: str) -> Constraint:
        """After the whole of `text`, which the grammar must allow."""
        constraint = self.start(TokenRules(grammar=grammar))
        for token in [*self.encode(text), END]:
            if not constraint.is_complete:
                assert token in self.allowed(constraint)
                self.advance(constraint, token)
        assert constraint.is_complete
        return constraint

    def walk(self, rules: TokenRules, seed: int, favorites: Iterable[str] = ()) -> str:
        """Draws until the output ends, leaning toward `favorites` and whatever closes JSON."""
        rng = random.Random(seed)
        phrases = [self.encode(text) for text in ['"', "}", "]", ",", *favorites]] + [[END]]
        constraint = self.start(rules)
        output: list[int] = []
        wanted: list[int] = []
        while not constraint.is_complete:
            allowed = self.allowed(constraint)
            assert constraint.error is None
            assert len(output) < 5_000
            fitting = [phrase for phrase in phrases if phrase[0] in allowed]
            if not wanted or wanted[0] not in allowed:
                is_leaning = fitting and rng.random() < 0.3
                wanted = list(rng.choice(fitting)) if is_leaning else [rng.choice(sorted(allowed))]
            output.append(wanted.pop(0))
            self.advance(constraint, output[-1])
        return self.tokenizer.decode(output[:-1] if output[-1] == END else output)


def tokens_of(mask: np.ndarray) -> set[int]:
    bits = (mask[:, None] >> np.arange(32)) & 1
    return set(np.flatnonzero(bits).tolist())
