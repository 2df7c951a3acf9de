"""Tells one model, with the settings that shape its answers, from another."""

import hashlib
import json
import os
from pathlib import Path

from octavo.frontend.chat.template import read_template
from octavo.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from octavo.options import EngineOptions
from octavo_server.settings import Settings

# Sizes, devices and speeds are left out: a job that ran out of memory resumes with other ones.
_OPTIONS = (
    "tokenizer", "tokenizer_revision", "skip_tokenizer_init", "hf_overrides", "runner", "convert",
    "pooler_config", "quantization", "logprobs_mode", "mm_processor_kwargs",
)  # fmt: skip
_SETTINGS = (
    "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "generation_config",
    "override_generation_config",
)  # fmt: skip
_FILES = (
    "*.safetensors", "config.json", ADAPTER_CONFIG, "generation_config.json", "tokenizer*.json",
    "chat_template.*",
)  # fmt: skip
_NUM_SAMPLES, _SAMPLE_BYTES = 64, 4096


def fingerprint(options: EngineOptions, settings: Settings) -> str:
    checkpoint = Checkpoint.of(options)
    values = {name: getattr(options, name) for name in _OPTIONS}
    values |= {name: getattr(settings, name) for name in _SETTINGS}
    values |= {
        "model": _identity(checkpoint),
        "adapter": checkpoint.adapter and _identity(checkpoint.adapter),
        "adapters": {
            name: _identity(checkpoint.open_other(p)) for name, p in settings.lora_modules
        },
        "is_dummy": options.load_format == "dummy",
        "chat_template": read_template(settings.chat_template),
    }
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def _identity(checkpoint: Checkpoint) -> object:
    """A folder is known by its contents: it may have moved, or been trained into again."""
    if checkpoint.repository:
        return checkpoint.repository.revision  # the commit
    paths = (path for pattern in _FILES for path in checkpoint.folder.glob(pattern))
    return {path.name: _sample(path) for path in paths if path.is_file()}


def _sample(path: Path) -> str:
    """A digest of evenly spaced pieces, which cover all of a small file."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
