"""The one form of an error about an image."""

from octavo.errors import InvalidRequest


def image_refusal(param: str, reason: str) -> InvalidRequest:
    """At the first four words, Claude Code stops sending the image again with every turn."""
    return InvalidRequest(f"Could not process image at {param}: {reason}.", param)
