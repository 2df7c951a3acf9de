"""A drafter's weight files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint

_PICKLE = "pytorch_model.bin"


@contextmanager
def drafter_files(checkpoint: Checkpoint) -> Iterator[list[Path]]:
    """EAGLE's authors publish only PyTorch's pickles. These are converted, and no code is run."""
    try:
        files = checkpoint.weight_files()
    except StartupError:
        if checkpoint.repository and checkpoint.repository.lacks(_PICKLE):
            checkpoint.repository.download([_PICKLE])
        if not (checkpoint.folder / _PICKLE).exists():
            raise
    else:
        yield files
        return
    with TemporaryDirectory(prefix="octavo-") as folder:
        _convert(checkpoint.folder / _PICKLE, converted := Path(folder, "model.safetensors"))
        yield [converted]


def _convert(source: Path, target: Path) -> None:
    try:
        tensors = torch.load(source, "cpu", weights_only=True)
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, target)
    except Exception as error:  # a pickle can fail in any way
        cause = str(error).partition("\n")[0]
        raise StartupError(f"{source} cannot be read as tensors ({cause:.200}).") from None
