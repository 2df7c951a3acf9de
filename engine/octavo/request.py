"""A request inside the engine: its tokens, how many of them are computed, and its blocks."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter

from octavo.messages import EngineRequest, Image, token_array


@dataclass(eq=False, slots=True)
class ChoiceGroup:
    """The requests that one client sent together: its `n` choices for each of its prompts."""

    order: tuple[int, int]  # of its first request
    num_open: int = 0
    num_running: int = 0
    num_tokens: int = 0  # for which its other requests have taken blocks
    is_large: bool = False  # see `octavo.scheduling.waiting`
    waiting: list[Request] = field(default_factory=list)  # its own queue, once it is large

    @property
    def priority(self) -> int:
        return self.order[0]


@dataclass(eq=False, slots=True)
class Request:
    """It has tokens, and some are not computed yet. That is all there is to prefill and decode.

    Only the device knows how many drafts a step in flight accepts. So the true number of computed
    tokens lies between `num_computed` and `max_computed`.
    """

    spec: EngineRequest
    order: tuple[int, int]  # priority, then arrival
    # A prompt's choices share these two, or a large `n` would multiply them.
    prompt: array[int]
    prompt_hashes: list[bytes]  # of the blocks that the prompt fills
    num_tokens: int  # the prompt and every committed output
    outputs: array[int] = field(default_factory=lambda: token_array(()))
    output_hashes: list[bytes] = field(default_factory=list)  # of the blocks after the prompt's
    group: ChoiceGroup | None = None
    compute_limit: int = 0  # how many tokens it needs computed; the last output is not fed back
    position_shift: int = 0  # see `CacheLayout.longrope_threshold`
    scores_prompt: bool = False  # if so it takes nothing from the cache, which holds no logits

    req_index: int | None = None  # its place in the device's tables while it runs
    is_decoding: bool = False  # the device holds its last token, so the host sends none
    num_computed: int = 0  # settled: those that are computed, or surely will be by a step in flight
    num_unsettled: int = 0  # drafts in flight, which may or may not be accepted
    num_pending: int = 0  # steps in flight that sample for it, each of them at least one token

    blocks: list[list[int]] = field(default_factory=list)  # for each block table
    num_published: int = 0  # blocks offered to the prefix cache
    num_cached: int | None = None  # tokens found in the prefix cache when it first ran

    def __lt__(self, other: Request) -> bool:
        return self.order < other.order

    @property
    def max_computed(self) -> int:
        return self.num_computed + self.num_unsettled

    @property
    def num_due(self) -> int:
        """The tokens that it could compute now, drafts apart. 0 if it may already have ended."""
        if self.is_decoding:
            return int(self.num_computed + self.num_unsettled < self.compute_limit)
        return self.num_tokens - self.num_computed

    @property
    def cache_root(self) -> tuple[str | None, bytes | None]:
        """Only requests that agree in this share blocks."""
        return self.spec.cache_salt, self.spec.adapter.digest if self.spec.adapter else None

    @property
    def block_hashes(self) -> list[bytes]:
        """Those that have been worked out so far."""
        return self.prompt_hashes + self.output_hashes

    def tokens_between(self, start: int, end: int) -> array[int]:
        num_prompt = len(self.prompt)
        if start >= num_prompt:
            return self.outputs[start - num_prompt : end - num_prompt]
        return self.prompt[start:end] + self.outputs[: max(end - num_prompt, 0)]

    def images_starting(self, start: int, end: int) -> list[Image]:
        images, key = self.spec.images or [], attrgetter("start")
        return images[bisect_left(images, start, key=key) : bisect_left(images, end, key=key)]

    def block_hash(self, index: int, block_size: int) -> bytes:
        """A digest of all that decides the contents of block `index`."""
        of_prompt, of_outputs = self.prompt_hashes, self.output_hashes
        if index < len(of_prompt):
            return of_prompt[index]
        while (known := len(of_prompt) + len(of_outputs)) <= index:
            parent = (of_outputs or of_prompt)[-1] if known else self._root_hash()
            end = (known + 1) * block_size
            contents = parent + self.tokens_between(end - block_size, end).tobytes()
            if self.spec.images:  # They all have the same placeholders.
                for image in self.images_starting(end - block_size, end):
                    contents += image.digest + image.start.to_bytes(4)
            digest = sha256(contents).digest()
            (of_prompt if end <= len(self.prompt) else of_outputs).append(digest)
        return of_prompt[index] if index < len(of_prompt) else of_outputs[index - len(of_prompt)]

    def _root_hash(self) -> bytes:
        """The salt is hashed too, so that none can pose as a parent followed by tokens."""
        return sha256(ascii((self.cache_root, self.position_shift)).encode()).digest()
