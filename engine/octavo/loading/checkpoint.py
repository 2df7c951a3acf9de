"""Finds a model's files, in a folder or on the hub. Imports neither torch nor transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_SMALL_FILES += ["encoding/encoding_*.py"]  # DeepSeek's is read for its wording, and never run
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """`folder` holds the configuration and the tokenizer. Weights are fetched when asked for."""

    name: str
    folder: Path
    revision: str | None = None

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        folder = Path(name).expanduser()
        if folder.is_file():
            raise StartupError(f"{name} is a file: give the folder that holds the model.")
        if not folder.is_dir():
            folder = _download(name, revision, _SMALL_FILES)
        return cls(name, folder, revision)

    def read_json(self, file_name: str) -> dict[str, Any]:
        """The object in one of the model's JSON files; empty if there is no such file."""
        path = self.folder / file_name
        if not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"{path} cannot be read ({error}): mend or replace it.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object: mend or replace it.")
        return content

    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end an answer, from `generation_config.json` or else `config.json`."""
        config = self.read_json("config.json")
        for fields in (self.read_json("generation_config.json"), config, config.get("text_config")):
            if isinstance(fields, dict) and (ids := fields.get("eos_token_id")) is not None:
                return frozenset(ids if isinstance(ids, list) else [ids])
        return frozenset()

    def weight_files(self) -> list[Path]:
        shards = self.read_json(_INDEX_FILE).get("weight_map") or {}
        names = sorted(set(shards.values()))
        paths = _weights_in(self.folder, names)
        if not Path(self.name).expanduser().is_dir() and not all(map(Path.exists, paths)):
            paths = _weights_in(_download(self.name, self.revision, [_SINGLE_FILE, *names]), names)
        for path in paths:
            if not path.exists():
                raise StartupError(
                    f"{self.name} has no {path.name}: Octavo reads safetensors weights only. "
                    "Add the file, or pass --load-format dummy for random weights."
                )
        return paths


def _weights_in(folder: Path, shards: list[str]) -> list[Path]:
    """As in transformers, the single file wins: an index beside it is often left from before."""
    single = folder / _SINGLE_FILE
    if not shards or (single.exists() and _SINGLE_FILE not in shards):
        return [single]
    return [folder / name for name in shards]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        problem = "is gated: accept its licence on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}: check --revision"
    except errors.LocalEntryNotFoundError:
        problem = (
            "is not a folder, is not in the cache and could not be fetched from the hub: "
            "check the name and the connection"
        )
    except (errors.HfHubHTTPError, errors.HFValidationError):
        problem = (
            "is neither a folder nor a model on the hub: "
            "check the name, and set HF_TOKEN if it is private"
        )
    except Exception as error:  # the disk's errors, and those of whichever HTTP client the hub uses
        problem = f"could not be downloaded ({error!r:.200}): check the disk and the network"
    raise StartupError(f"Model {name!r} {problem}.")
