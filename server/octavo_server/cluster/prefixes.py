"""Recognises prompts that begin alike, from a request's JSON and without a tokenizer."""

import codecs
import re

import msgspec

from octavo.dispatch.prefixes import MAX_BYTES, block_keys

_ABSENT = msgspec.Raw()
# Claude Code opens its system prompt with a line that keeps changing, and that no model is shown.
_BILLING_LINE = re.compile(rb'x-anthropic-billing-header:[^"\\]*')


class _Prompt(msgspec.Struct):
    """Every protocol's fields that reach the prompt, in the order in which they usually do."""

    model: msgspec.Raw = _ABSENT  # A cluster's adapters never change, so a name stands for one.
    cache_salt: msgspec.Raw = _ABSENT
    tools: msgspec.Raw = _ABSENT
    system: msgspec.Raw = _ABSENT
    instructions: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT


def prefix_keys(body: bytes, tenant: bytes = b"") -> list[bytes]:
    """Tenants have separate caches, so they have no keys in common."""
    try:
        prompt = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Prompt)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return []  # a replica will say what is wrong with it
    fields = msgspec.structs.astuple(prompt)
    text = b"".join(memoryview(field)[:MAX_BYTES] for field in fields)[:MAX_BYTES]
    return block_keys(_BILLING_LINE.sub(b"", text, count=1), tenant)
