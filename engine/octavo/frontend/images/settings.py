"""Reads a model's files for transformers, which fails on a byte order mark and checks no number."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from transformers import CONFIG_MAPPING

from octavo.frontend.images.layouts import MOST_CROPS
from octavo.frontend.images.phi3_v import phi3_v_config
from octavo.loading.checkpoint import IMAGE_SETTINGS_FILES

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Finite = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class _Numbers(msgspec.Struct):
    """The settings that are numbers. A file may have others."""

    # Not tuples of three: msgspec crashes on a union of one with a bounded number.
    image_mean: _Finite | list[_Finite] | None = None
    image_std: _Positive | list[_Positive] | None = None
    rescale_factor: _Positive | None = None
    resample: int | None = None
    size: _Count | dict[str, _Count | None] | list[_Count] | None = None
    min_pixels: _Count | None = None
    max_pixels: _Count | None = None
    max_soft_tokens: _Count | None = None
    num_crops: Annotated[int, msgspec.Meta(ge=1, le=MOST_CROPS)] | None = None


def read_config(folder: str) -> Any:
    """config.json as transformers' class for it."""
    stated = _read(Path(folder, "config.json"))
    if stated["model_type"] == "phi3_v":
        return phi3_v_config(stated)
    return CONFIG_MAPPING[stated["model_type"]].from_dict(stated, attn_implementation="sdpa")


def read_processor_settings(folder: str) -> dict[str, Any]:
    """Raises `ValueError` that names the file and the field."""
    own_file, file = (Path(folder, name) for name in IMAGE_SETTINGS_FILES)
    if not file.exists() or (stated := _read(file).get("image_processor")) is None:
        stated = _read(file := own_file)
    try:
        numbers = msgspec.structs.asdict(msgspec.convert(stated, _Numbers, strict=False))
    except msgspec.ValidationError as error:
        raise ValueError(f"{file.name} must be mended: {error}") from None
    return {name: numbers.get(name, value) for name, value in stated.items()}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())
