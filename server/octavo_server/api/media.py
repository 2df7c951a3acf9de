"""Images as the front end takes them, and what stands in for media that a model cannot read."""

from collections.abc import Iterable
from typing import Any

from octavo.errors import InvalidRequest

ImagePart = dict[str, Any]
Piece = str | ImagePart  # of a message's content

_UNSEEN_IMAGE = "[image left out: this model reads only text]"
_REASONS = {"image": "it must be given by a URL or as base64, since no files are stored"}


def image_piece(url: object, param: str, is_asked_about: bool = False) -> Piece:
    """An image that the user is not asking about is a note to a model that takes no images.

    Clients resend their whole history, so refusing it would end the conversation.
    """
    if not (url and isinstance(url, str)):
        return media_piece("image", param, is_asked_about)
    part = {"type": "image_url", "image_url": {"url": url}, "param": param}
    return part if is_asked_about else part | {"fallback": _UNSEEN_IMAGE}


def media_piece(kind: str, param: str, is_asked_about: bool) -> str:
    """For what no model is shown. Claude Code drops a part after "Could not process <kind>"."""
    if is_asked_about:
        reason = _REASONS.get(kind, "only text and images can be read")
        raise InvalidRequest(
            f"{param} is not supported. Could not process {kind}: {reason}.", param
        )
    return media_note(kind)


def media_note(kind: str) -> str:
    """Stands in for a sound or the like, so that the model knows what it has not been given."""
    return f"[{kind} left out: this model cannot read it]"


def prefixed(prefix: str, pieces: list[Piece]) -> list[Piece]:
    if pieces and isinstance(first := pieces[0], str):
        return [prefix + first, *pieces[1:]]
    return [prefix, *pieces]


def as_part(piece: Piece) -> dict[str, Any]:
    return {"type": "text", "text": piece} if isinstance(piece, str) else piece


def as_content(pieces: Iterable[Piece]) -> str | list[dict[str, Any]]:
    """One text, unless there are images."""
    parts = [as_part(piece) for piece in pieces]
    if any(part["type"] != "text" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)
