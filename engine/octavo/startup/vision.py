"""Builds a model's vision tower, if it has one that is wanted."""

from typing import Any

from octavo.errors import StartupError
from octavo.frontend.images.layouts import Layout, check_settings, layout_of
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.messages import Image
from octavo.options import EngineOptions
from octavo.runner.model_runner import ModelRunner
from octavo.vision.encoder import ASPECT_MARGIN, Encoder
from octavo.vision.steps import Vision
from octavo.vision.towers import TOWERS, Tower


def declare_vision(
    checkpoint: Checkpoint, weights: Weights, runner: ModelRunner, options: EngineOptions
) -> Vision | None:
    """Adds the tower's parameters to `weights`."""
    if not options.max_images or options.skip_tokenizer_init:
        return None
    if (layout := layout_of(checkpoint)) is None:
        return None
    # These take seconds to import.
    from transformers.initialization import no_init_weights

    from octavo.frontend.images.settings import read_config

    settings, folder = options.mm_processor_kwargs or {}, str(checkpoint.folder)
    try:
        check_settings(layout, settings)
    except ValueError as error:
        raise StartupError(f"{error}.") from None
    try:
        config = read_config(folder)
        with no_init_weights():
            tower = TOWERS[config.model_type](config)
        names = _stored_names(tower, weights, options.load_format == "dummy")
        largest, count = _largest(folder, layout, settings, runner.cache.config.max_length)
    except Exception as error:  # transformers raises many kinds, and text needs none of this
        logger.warning(f"Images are refused, and only text is served: {error!s:.300}")
        return None
    _declare(tower, weights, names)
    max_tokens = int(count * ASPECT_MARGIN)
    if tower.bidirectional:  # Such an image must fit one step.
        max_tokens = min(max_tokens, runner.max_num_tokens)
    logger.info(f"Images: up to {max_tokens:,} tokens each")
    return Vision(Encoder(tower, weights.dtype, weights.device, max_tokens, largest))


def _stored_names(tower: Tower, weights: Weights, is_dummy: bool) -> dict[str, str]:
    names = {}
    for prefix, module in tower.modules.items():
        for name in module.state_dict():
            spellings = _spellings(tower, prefix, name)
            if not (found := spellings if is_dummy else [*filter(weights.has, spellings)]):
                raise ValueError(f"the checkpoint lacks the tensor {spellings[0]}")
            names[spellings[0]] = found[0]
    return names


def _declare(tower: Tower, weights: Weights, names: dict[str, str]) -> None:
    for prefix, module in tower.modules.items():
        tensors = {
            name: weights.declare(names[f"{prefix}.{name}"], *tensor.shape)
            for name, tensor in module.state_dict().items()
        }
        module.requires_grad_(False).load_state_dict(tensors, assign=True)
        module.to(weights.device).eval()


def _spellings(tower: Tower, prefix: str, name: str) -> list[str]:
    """Transformers has moved these in and out of wrappers, and renamed some."""
    inners = ("", "vision_model.")
    names = [f"{outer}{prefix}.{inner}{name}" for outer in ("", "model.") for inner in inners]
    old = tower.published_names
    return names + [".".join(old.get(part, part) for part in each.split(".")) for each in names]


def _largest(
    folder: str, layout: Layout, settings: dict[str, Any], max_length: int
) -> tuple[Image, int]:
    """A blank image of the most tokens that the settings and the context allow, and how many."""
    import PIL.Image

    from octavo.frontend.images.processing import Processor

    processor, token = Processor(folder), layout.token
    image, text = processor(PIL.Image.new("RGB", layout.costliest), settings)
    if (count := text.count(token)) > max_length:
        width, height = (int(side * (max_length / count) ** 0.5) + 1 for side in layout.costliest)
        smaller, text = processor(PIL.Image.new("RGB", (width, height)), settings)
        if text.count(token) >= 0.9 * max_length:
            return smaller, text.count(token)
    return image, count
