"""The config and the image processor of Phi-3.5-vision, which transformers lacks."""

import math
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image
from transformers import CLIPVisionConfig
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

_CLIP_LAYERS, _PATCH_SIZE, _HEAD_DIM = 24, 14, 64
# Each field's meaning if it is left out, and the one value that is implemented.
_ONLY: dict[str, dict[str, tuple[object, object]]] = {
    "img_processor": {
        "model_name": (None, "openai/clip-vit-large-patch14-336"),
        "type_feature": ("patch", "patch"),
    },
    "embd_layer": {
        "use_hd_transform": (False, True),
        "with_learnable_separator": (False, True),
        "hd_transform_order": ("glb_sub", "sub_glb"),
        "projection_cls": ("linear", "mlp"),
    },
}


def phi3_v_config(stated: dict[str, Any]) -> SimpleNamespace:
    """The file only names its tower, so the other sizes follow from CLIP's proportions."""
    for part, settings in _ONLY.items():
        for name, (default, wanted) in settings.items():
            if stated[part].get(name, default) != wanted:
                raise ValueError(f"{part}.{name} in config.json must be {wanted!r}")
    tower = stated["img_processor"]
    width = tower["image_dim_out"]
    vision = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // _HEAD_DIM,
        # The layers after the one that gives the features are not built.
        num_hidden_layers=range(_CLIP_LAYERS + 1)[tower.get("layer_idx", -2)],
        patch_size=_PATCH_SIZE,
        image_size=2 * _PATCH_SIZE * math.isqrt(tower["num_img_tokens"]),
        attn_implementation="sdpa",
    )
    return SimpleNamespace(**stated | {"vision_config": vision})


@dataclass
class Phi3VImageProcessor:
    """The HD transform. It has the interface of transformers' processors, and never scales."""

    tile_size: int
    num_crops: int = 1
    image_mean: Any = tuple(OPENAI_CLIP_MEAN)
    image_std: Any = tuple(OPENAI_CLIP_STD)

    do_rescale = do_normalize = True
    rescale_factor = 1 / 255

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "Phi3VImageProcessor":
        names = (field.name for field in fields(cls))
        return cls(**{name: settings[name] for name in names if settings.get(name) is not None})

    def __call__(self, images: list[Any], **settings: Any) -> dict[str, np.ndarray]:
        num_crops = settings.get("num_crops", self.num_crops)
        return {"pixel_values": np.stack([self._fill_tiles(each, num_crops) for each in images])}

    def _fill_tiles(self, image: Any, num_crops: int) -> np.ndarray:
        """[3, height, width]. The longer side fills its tiles, and the other is padded in white."""
        if image.width < image.height:
            lying = image.transpose(PIL.Image.Transpose.TRANSPOSE)
            return self._fill_tiles(lying, num_crops).swapaxes(1, 2)
        ratio = image.width / image.height
        columns = max(n for n in range(1, num_crops + 1) if n * math.ceil(n / ratio) <= num_crops)
        width = columns * self.tile_size
        resized = image.resize((width, int(width / ratio)), PIL.Image.Resampling.BILINEAR)
        spare = -resized.height % self.tile_size
        margins = (0, 0), (spare // 2, spare - spare // 2), (0, 0)
        return np.pad(np.asarray(resized).transpose(2, 0, 1), margins, constant_values=255)
