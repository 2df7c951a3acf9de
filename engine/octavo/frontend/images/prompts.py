"""Puts a prompt's images in the places of its placeholders."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from octavo.errors import InvalidRequest, Overflow
from octavo.frontend.images.layouts import Layout, check_settings
from octavo.frontend.images.refusal import image_refusal
from octavo.frontend.images.sources import Sources
from octavo.frontend.images.workers import Workers
from octavo.frontend.tokenizer import Tokenizer
from octavo.messages import Image
from octavo.options import EngineOptions, FrontendOptions
from octavo.reports import EngineInfo

MAX_PIXEL_BYTES = 512 << 20  # of one prompt's images after resizing, at three bytes a pixel
MAX_FETCH_S = 60  # for all of one prompt's images


class ImageSource(NamedTuple):
    source: Any  # a URL, a file's bytes or a Pillow image
    param: str  # where the caller put it


class PromptImages(NamedTuple):
    """A prompt's images before it is tokenized."""

    images: list[Image]
    counts: list[int]  # the tokens of each that take features
    token_id: int

    def placed(self, tokens: Sequence[int]) -> list[Image]:
        """With their runs in `tokens`."""
        places = [place for place, token in enumerate(tokens) if token == self.token_id]
        if len(places) != sum(self.counts):
            raise InvalidRequest(
                f"The prompt has {len(places)} image tokens, and its images need "
                f"{sum(self.counts)}: truncate no image, and write only its placeholder.",
                "prompt",
            )
        rest = iter(places)
        return [
            replace(image, runs=_runs(islice(rest, count)))
            for image, count in zip(self.images, self.counts, strict=True)
        ]


def _runs(places: Iterable[int]) -> list[tuple[int, int]]:
    runs = ([*run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]


class ImageIntake:
    """Its methods raise `InvalidRequest`. They can be slow, and are safe across threads."""

    def __init__(
        self,
        layout: Layout,
        folder: str,
        tokenizer: Tokenizer,
        info: EngineInfo,
        engine: EngineOptions,
        options: FrontendOptions,
    ) -> None:
        self.layout, self._tokenizer, self._info, self._engine = layout, tokenizer, info, engine
        self._sources = Sources(options.allowed_media_domains, options.allowed_local_media_path)
        self._workers = Workers(folder)

    def expand(
        self,
        prompt: str | Iterable[int],
        sources: Sequence[ImageSource],
        settings: Mapping[str, Any] | None,
        salt: str | None,
    ) -> tuple[str | list[int], PromptImages]:
        """The prompt with each image's tokens for its placeholder."""
        if len(sources) > (most := self._engine.max_images):
            raise InvalidRequest(
                f"The prompt has {len(sources)} images, and --limit-mm-per-prompt allows {most}.",
                sources[most].param,
            )
        placeholder, token_id = self.layout.placeholder, self._id_of(self.layout.token)
        mark: Any = placeholder if isinstance(prompt, str) else self._id_of(placeholder)
        whole: Any = self._unnumbered(prompt) if isinstance(prompt, str) else list(prompt)
        if (found := whole.count(mark)) != len(sources):
            raise InvalidRequest(
                f"The prompt has {found} placeholders for {len(sources)} images: "
                f"write {self.layout.frame.format(placeholder)} where each belongs.",
                "prompt",
            )
        images, texts, counts = self._process(sources, settings or {}, salt)
        found_images, rest = PromptImages(images, counts, token_id), iter(texts)
        if isinstance(whole, str):
            first, *pieces = whole.split(placeholder)
            return first + "".join(next(rest) + piece for piece in pieces), found_images
        spans = (self._encode(next(rest)) if token == mark else [token] for token in whole)
        return [token for span in spans for token in span], found_images

    def _unnumbered(self, prompt: str) -> str:
        """A conversation has plain placeholders, so a numbered one in its text stays text."""
        pattern, placeholder = self.layout.numbered, self.layout.placeholder
        if pattern is None or placeholder in prompt:
            return prompt
        numbers = re.findall(pattern, prompt)
        if numbers != [str(index + 1) for index in range(len(numbers))]:
            raise InvalidRequest(
                "The prompt's image placeholders must be numbered from 1, in order.", "prompt"
            )
        return re.sub(pattern, placeholder, prompt)

    def _process(
        self, sources: Sequence[ImageSource], asked: Mapping[str, Any], salt: str | None
    ) -> tuple[list[Image], list[str], list[int]]:
        settings = {**(self._engine.mm_processor_kwargs or {}), **asked}
        try:
            check_settings(self.layout, settings)
        except ValueError as error:
            raise InvalidRequest(f"{error}.", "mm_processor_kwargs") from None
        images, texts, counts, num_bytes, fetch_s = [], [], [], 0, 0.0
        for source, param in sources:
            started_at = time.monotonic()
            data = self._sources.read(source, param) if isinstance(source, str) else source
            if (fetch_s := fetch_s + time.monotonic() - started_at) > MAX_FETCH_S:
                raise image_refusal(param, f"fetching the images took over {MAX_FETCH_S} s")
            image, text = self._workers.process(data, settings, param, salt)
            images.append(image)
            texts.append(text)
            counts.append(text.count(self.layout.token))
            num_bytes += len(image.pixels)
            self._check_room(counts, num_bytes, param)
        return images, texts, counts

    def _check_room(self, counts: list[int], num_bytes: int, param: str) -> None:
        """After each image, so that no more are decoded in vain."""
        limit, most = self._info.max_model_len, self._info.max_image_tokens
        if (total := sum(counts)) > limit:
            raise InvalidRequest(
                f"This model's maximum context length is {limit} tokens, and the images up to "
                f"{param} take {total}: send fewer or smaller ones.",
                param,
                Overflow(total, limit),
            )
        if counts[-1] > most:
            raise image_refusal(
                param,
                f"it takes {counts[-1]} tokens, and the server's --mm-processor-kwargs and "
                f"--max-num-batched-tokens leave room for {most} in one image",
            )
        if num_bytes > MAX_PIXEL_BYTES:
            raise InvalidRequest(
                f"The images up to {param} have over {MAX_PIXEL_BYTES // 3:,} pixels after "
                "resizing: send fewer or smaller ones.",
                param,
            )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _id_of(self, token: str) -> int:
        if (token_id := self._tokenizer.pretrained.get_added_vocab().get(token)) is None:
            raise InvalidRequest(f"The tokenizer lacks {token}, which images need.", "prompt")
        return token_id
