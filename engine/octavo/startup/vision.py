"""Builds a model's vision tower, if it has one that is wanted."""

from typing import Any

from octavo.errors import StartupError
from octavo.frontend.images.layouts import check_settings, layout_of
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.messages import Image
from octavo.options import EngineOptions
from octavo.runner.model_runner import ModelRunner
from octavo.vision.encoder import Encoder
from octavo.vision.steps import Vision
from octavo.vision.towers import TOWERS, Tower

_LARGER_THAN_ANY = 4096  # the side of a picture that every processor's own settings shrink
_OTHER_SHAPES = 1.25  # A picture that is not square may round to this many more tokens.


def declare_vision(
    checkpoint: Checkpoint, weights: Weights, runner: ModelRunner, options: EngineOptions
) -> Vision | None:
    """Adds the tower's parameters to `weights`."""
    if not options.max_images or options.skip_tokenizer_init:
        return None
    if (layout := layout_of(checkpoint)) is None:
        return None
    # These take seconds to import.
    from transformers import AutoConfig
    from transformers.initialization import no_init_weights

    settings, folder = options.mm_processor_kwargs or {}, str(checkpoint.folder)
    try:
        check_settings(layout, settings)
        config = AutoConfig.from_pretrained(folder, attn_implementation="sdpa")
        with no_init_weights():
            tower = TOWERS[config.model_type](config)
        largest, count = _largest(folder, layout.token, settings, runner.cache.config.max_length)
    except (ValueError, TypeError, KeyError, OSError, ImportError) as error:
        raise StartupError(
            f"Images cannot be served ({error!s:.300}): mend that, or pass --language-model-only."
        ) from None
    if not _declare(tower, weights, options.load_format == "dummy"):
        logger.info("Images: none, as the checkpoint has no vision tower")
        return None
    max_tokens = int(count * _OTHER_SHAPES)
    if tower.both_ways:  # Such an image must fit one step.
        max_tokens = min(max_tokens, runner.max_num_tokens)
    logger.info(f"Images: up to {max_tokens:,} tokens each")
    return Vision(Encoder(tower, weights.dtype, weights.device, max_tokens, largest))


def _declare(tower: Tower, weights: Weights, is_dummy: bool) -> bool:
    """False, with nothing declared, if the files hold no part of it."""
    stored = {
        (prefix, name): next(filter(weights.has, _spellings(prefix, name)), None)
        for prefix, module in tower.modules.items()
        for name in module.state_dict()
    }
    if not (is_dummy or any(stored.values())):
        return False
    for prefix, module in tower.modules.items():
        tensors = {
            name: weights.declare(stored[prefix, name] or f"{prefix}.{name}", *tensor.shape)
            for name, tensor in module.state_dict().items()
        }
        module.requires_grad_(False).load_state_dict(tensors, assign=True)
        module.to(weights.device).eval()
    return True


def _spellings(prefix: str, name: str) -> list[str]:
    """Transformers has moved these in and out of wrappers."""
    inners = ("", "vision_model.")
    return [f"{outer}{prefix}.{inner}{name}" for outer in ("", "model.") for inner in inners]


def _largest(
    folder: str, token: str, settings: dict[str, Any], max_length: int
) -> tuple[Image, int]:
    """A blank picture of the most tokens that the settings and the context allow, and how many."""
    import PIL.Image

    from octavo.frontend.images.processing import Processor

    processor, side = Processor(folder), _LARGER_THAN_ANY
    image, text = processor(PIL.Image.new("RGB", (side, side)), settings)
    if (count := text.count(token)) > max_length:
        side = int(side * (max_length / count) ** 0.5) + 1
        smaller, text = processor(PIL.Image.new("RGB", (side, side)), settings)
        if text.count(token) >= 0.9 * max_length:
            return smaller, text.count(token)
    return image, count
