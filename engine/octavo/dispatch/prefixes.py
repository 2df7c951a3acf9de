"""The keys by which `Placement` recognises prompts that begin alike."""

import hashlib

from msgspec import msgpack

from octavo.messages import EngineRequest, token_array

MAX_BYTES = 2**20  # of a prompt, beyond which it has no keys
_BLOCK_BYTES = 256  # about one block of the KV cache, both in text and in token ids
_GROWTH = 64  # a later block is this fraction of what precedes it, so long prompts have few keys


def block_keys(prompt: bytes, namespace: bytes) -> list[bytes]:
    """A key for each full block, which stands for all bytes up to its end. At most about 330.

    Prompts in different namespaces have no keys in common.
    """
    digest = hashlib.blake2b(hashlib.blake2b(namespace).digest(), digest_size=8)
    keys, start, length = [], 0, min(len(prompt), MAX_BYTES)
    while (end := start + max(_BLOCK_BYTES, start // _GROWTH)) <= length:
        digest.update(prompt[start:end])
        keys.append(digest.digest())
        start = end
    return keys


def request_keys(request: EngineRequest) -> list[bytes]:
    """They tell apart all that the KV cache does: tokens, images, the salt and the adapter."""
    tokens = token_array(request.prompt)
    for image in request.images or ():  # They all have the same placeholders.
        tokens[image.start] = int.from_bytes(image.digest[: tokens.itemsize])
    salt = (request.cache_salt or "").encode(errors="surrogatepass")
    adapter = request.adapter.digest if request.adapter else None
    return block_keys(tokens.tobytes(), msgpack.encode([salt, adapter]))
