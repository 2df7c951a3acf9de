"""Byte-level BPE writes a printable byte as itself and the others as U+0100 onwards."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_CHAR_OF = {byte: chr(byte) for byte in _PRINTABLE}
_CHAR_OF |= {byte: chr(0x100 + index) for index, byte in enumerate(_OTHERS)}

BYTE_OF = {char: byte for byte, char in _CHAR_OF.items()}


def spell(content: bytes) -> str:
    return content.decode("latin-1").translate(_CHAR_OF)
