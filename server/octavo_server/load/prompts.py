"""Sources of conversations.

A source gives the same lengths in the same order on every call, so that loads can be compared,
and new content for each `content_seed`, so that no pass finds an earlier one in a prefix cache.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from octavo.bench import workloads
from octavo_server.load.conversation import Conversation, Message, Turn

# Each of these, after a space, is one token in the common tokenizers.
_COMMON_TEXT = """
    air back bank bed bird black blue board boat body book box boy bread bridge call car care case
    child city class cold color corner country court cup dark day deep dog door dream earth east
    end eye face fact fall family farm field fire fish floor food foot forest free friend game
    garden girl glass gold green ground group half hall hand head heart high hill home horse hour
    house ice idea iron island job key king lake land law letter life light line long map market
    milk mind money month moon morning music name night north note number office oil order page
    paper park part place plan plant point power rain red river road rock room salt school sea
    season ship side sign sky snow song sound south space spring star stone story street summer
    sun table team time town train tree voice wall water west wheel white wind window winter wood
"""
COMMON_WORDS = _COMMON_TEXT.split()

_NUM_TAG_WORDS = 4


class PromptSource(Protocol):
    def conversations(self, count: int, content_seed: int) -> list[Conversation]: ...


@dataclass
class WorkloadPrompts:
    name: str
    vocab_size: int

    def conversations(self, count: int, content_seed: int) -> list[Conversation]:
        requests = workloads.make_requests(self.name, self.vocab_size, content_seed)
        return [[Turn(output_len, token_ids=prompt)] for prompt, output_len in requests[:count]]


@dataclass
class RandomPrompts:
    """Random token ids or, for chat, random words."""

    input_len: int
    output_len: int
    range_ratio: float
    prefix_len: int
    num_prefixes: int
    num_turns: int
    vocab_size: int
    words: Sequence[str] | None  # None sends token ids
    seed: int

    def conversations(self, count: int, content_seed: int) -> list[Conversation]:
        lengths, content = random.Random(self.seed), random.Random(content_seed)
        vocabulary = range(len(self.words) if self.words else self.vocab_size)
        prefixes = [
            content.choices(vocabulary, k=self.prefix_len) for _ in range(self.num_prefixes)
        ]

        def turn(prefix: list[int]) -> Turn:
            ids = prefix + content.choices(vocabulary, k=self._vary(self.input_len, lengths))
            output_len = self._vary(self.output_len, lengths)
            if not self.words:
                return Turn(output_len, token_ids=ids)
            text = " ".join(map(self.words.__getitem__, ids))
            return Turn(output_len, (Message(role="user", content=text),))

        return [
            [turn(prefixes[index % len(prefixes)]), *(turn([]) for _ in range(1, self.num_turns))]
            for index in range(count)
        ]

    def _vary(self, length: int, rng: random.Random) -> int:
        spread = int(length * self.range_ratio)
        return rng.randint(length - spread, length + spread)


@dataclass
class DatasetPrompts:
    """A file's conversations, shuffled, and repeated if there are too few.

    A few random words open every conversation. They are the same throughout one lap of the file,
    which keeps the prefixes that its conversations share, and differ from lap to lap.
    """

    dataset: list[Conversation]
    words: Sequence[str]
    seed: int

    def conversations(self, count: int, content_seed: int) -> list[Conversation]:
        shuffled = random.Random(self.seed).sample(self.dataset, len(self.dataset))
        content = random.Random(content_seed)
        conversations: list[Conversation] = []
        while (num_missing := count - len(conversations)) > 0:
            tag = " ".join(content.choices(self.words, k=_NUM_TAG_WORDS))
            conversations += [_tagged(original, tag) for original in shuffled[:num_missing]]
        return conversations


def _tagged(conversation: Conversation, tag: str) -> Conversation:
    first_turn, *later_turns = conversation
    opening, *others = first_turn.messages
    opening = Message(role=opening["role"], content=f"{tag}\n{opening['content']}")
    return [first_turn._replace(messages=(opening, *others)), *later_turns]


@dataclass
class WithPauses:
    """Another source's conversations, whose users think before each later turn."""

    source: PromptSource
    think_time_s: float
    seed: int

    def conversations(self, count: int, content_seed: int) -> list[Conversation]:
        rng = random.Random(f"pauses/{self.seed}")

        def paused(turn: Turn) -> Turn:
            # Varied, or users who began together would stay in step.
            return turn._replace(pause_s=self.think_time_s * rng.uniform(0.5, 1.5))

        conversations = self.source.conversations(count, content_seed)
        return [[first, *map(paused, later)] for first, *later in conversations]
