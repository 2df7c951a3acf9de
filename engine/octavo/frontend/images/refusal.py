"""The one form of an error about an image."""

from octavo.errors import InvalidRequest


def image_refusal(param: str, reason: str) -> InvalidRequest:
    """Claude Code looks for "Could not process image", and then stops resending the image."""
    return InvalidRequest(f"Could not process image at {param}: {reason}.", param)
