"""A prompt as the Python API takes it: a text, token ids, or a dictionary that holds either."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from octavo.errors import InvalidRequest
from octavo.frontend.images.prompts import ImageSource

_PROMPT_KEYS = {
    "prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs",
    "multi_modal_uuids",  # not needed, as images are known by their contents
}  # fmt: skip

Prompt = str | Mapping[str, Any] | Sequence[int]


def unpack_prompt(prompt: Prompt) -> tuple[str | Iterable[int], str | None]:
    """The text or the token ids, and the cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    if unknown := set(prompt) - _PROMPT_KEYS:
        raise InvalidRequest(f"A prompt cannot have {unknown.pop()!r}.", "prompt")
    return prompt.get("prompt_token_ids", prompt.get("prompt", ())), prompt.get("cache_salt")


def image_sources_of(prompt: Prompt) -> tuple[list[ImageSource], Mapping[str, Any] | None]:
    """Those in `multi_modal_data`, and the settings for them."""
    if not isinstance(prompt, Mapping) or not (data := prompt.get("multi_modal_data")):
        return [], None
    if not isinstance(data, Mapping) or set(data) != {"image"}:
        raise InvalidRequest('multi_modal_data must be {"image": ...}.', "multi_modal_data")
    given = data["image"]
    sources = [
        each
        if isinstance(each, ImageSource)
        else ImageSource(each, f"multi_modal_data.image[{index}]")
        for index, each in enumerate(given if isinstance(given, list | tuple) else [given])
    ]
    for source, param in sources:
        if not (isinstance(source, str | bytes) or hasattr(source, "getpixel")):
            raise InvalidRequest(f"{param} must be a Pillow image, a file's bytes or a URL.", param)
    return sources, prompt.get("mm_processor_kwargs")
