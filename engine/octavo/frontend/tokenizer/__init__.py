"""Between text and token ids.

tokenizer   encodes and decodes
pretrained  loads a checkpoint's tokenizer files with transformers
tekken      converts Mistral's own vocabulary file
byte_level  the characters that stand for bytes in a vocabulary
deepseek/   chat templates for the models that are published without one
"""

from octavo.frontend.tokenizer.tokenizer import REPLACEMENT, Tokenizer

__all__ = ["REPLACEMENT", "Tokenizer"]
