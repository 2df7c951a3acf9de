"""Runs transformers' image processor. It imports torch, so the front end has workers do it."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import numpy as np
import transformers

from octavo.frontend.images.layouts import LAYOUTS
from octavo.frontend.images.phi3_v import Phi3VImageProcessor
from octavo.frontend.images.settings import read_config, read_processor_settings
from octavo.messages import Image


class Processor:
    def __init__(self, folder: str) -> None:
        self._config = read_config(folder)
        self._layout = LAYOUTS[self._config.model_type]
        settings = read_processor_settings(folder) | self._layout.fixed(self._config)
        name = self._layout.processor
        kind: Any = getattr(transformers, name) if name else Phi3VImageProcessor
        self._processor = kind.from_dict(settings)

    def __call__(self, rgb: Any, settings: Mapping[str, Any]) -> tuple[Image, str]:
        """An upright RGB image as the engine takes it, and the text that stands for it."""
        processor, settings = self._processor, dict(settings)
        if {"min_pixels", "max_pixels"} & settings.keys():  # transformers ignores one on its own
            size = dict(settings.get("size") or processor.size)
            most = settings.pop("max_pixels", size["longest_edge"])
            least = settings.pop("min_pixels", min(size["shortest_edge"], most))
            settings["size"] = {"shortest_edge": least, "longest_edge": most}

        def process(**more: Any) -> Any:
            # The engine scales the pixels, so that they travel as bytes.
            unscaled = {"do_rescale": False, "do_normalize": False}
            return processor([rgb], return_tensors="np", **settings | unscaled | more)

        pixels, grid, text = self._layout.cut(process, self._config)
        scales = np.full(3, processor.rescale_factor if processor.do_rescale else 1.0)
        shifts = np.zeros(3)
        if processor.do_normalize:
            scales /= processor.image_std
            shifts -= np.divide(processor.image_mean, processor.image_std)
        data = pixels.astype(np.uint8, copy=False).tobytes()
        digest = sha256(ascii((pixels.shape, grid)).encode())
        digest.update(data)
        image = Image(digest.digest(), data, pixels.shape, grid, scales.tolist(), shifts.tolist())
        return image, text
