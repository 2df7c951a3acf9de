"""A thinking block's signature, which carries the thinking when the client asks not to see it.

The server stores nothing, and the model needs its thoughts again after a tool call. They are
encoded, not encrypted: the client could have had them in the clear.
"""

import base64

# Some clients drop a thinking block that has no signature.
UNSIGNED = "unsigned"
_CARRIES_THINKING = "octavo:"


def signature_with(thinking: str) -> str:
    return _CARRIES_THINKING + base64.b64encode(thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Empty for a signature of another server, or a damaged one."""
    if not signature.startswith(_CARRIES_THINKING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_THINKING), validate=True).decode()
    except ValueError:
        return ""
