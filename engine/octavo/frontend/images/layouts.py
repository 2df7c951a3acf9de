"""How each kind of model cuts up an image, and what stands for it in the prompt."""

# ruff: noqa: RUF001  (Hunyuan's tokens have wide bars)

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from octavo.loading.checkpoint import IMAGE_SETTINGS_FILES, Checkpoint

_MOST_PIXELS, _LONGEST_EDGE = 2**25, 8192
MOST_CROPS = 64
_HUNYUAN_TOKEN = "<｜hy_place▁holder▁no▁102｜>"


class Cut(NamedTuple):
    pixels: Any  # an array with the channels on its second axis
    grid: tuple[int, int]  # rows and columns, of tokens or of tiles
    text: str  # takes the place of the placeholder


class Layout(NamedTuple):
    processor: str | None  # its class in transformers, which has none for Phi-3.5-vision
    placeholder: str  # one for each image in a prompt
    token: str  # of those in `Cut.text`, the one that takes the tower's features
    cut: Callable[[Callable[..., Any], Any], Cut]  # given the processor's call and the config
    fixed: Callable[[Any], dict[str, Any]]  # processor settings that the tower's config dictates
    limits: Mapping[str, int]  # the `mm_processor_kwargs` that it takes, with their largest numbers
    frame: str = "{}"  # what the chat template writes around the placeholder
    costliest: tuple[int, int] = (4096, 4096)  # width and height of an image with the most tokens
    numbered: str | None = None  # a pattern for placeholders that carry their image's number
    leads: bool = False  # The template knows no images, and they go before a message's text.
    opening: str = ""  # what a conversation with images begins with, before the template's text


def _patches(token: str, process: Callable[..., Any], config: Any) -> Cut:
    """Qwen's way: a list of patches, of which each small square becomes a token."""
    made, vision = process(), config.vision_config
    rows, columns = (int(n) // vision.spatial_merge_size for n in made["image_grid_thw"][0][1:])
    frames = made["pixel_values"].reshape(len(made["pixel_values"]), 3, -1, vision.patch_size**2)
    return Cut(frames[:, :, 0], (rows, columns), token * (rows * columns))


def _still_fixed(config: Any) -> dict[str, Any]:
    vision = config.vision_config
    sizes = {"patch_size": vision.patch_size, "merge_size": vision.spatial_merge_size}
    return sizes | {"temporal_patch_size": 1}


def _frames_fixed(config: Any) -> dict[str, Any]:
    return _still_fixed(config) | {"temporal_patch_size": config.vision_config.temporal_patch_size}


def _hunyuan(process: Callable[..., Any], config: Any) -> Cut:
    """The tower adds a token to each row, and one at each end."""
    pixels, (rows, columns), text = _patches(_HUNYUAN_TOKEN, process, config)
    return Cut(pixels, (rows, columns), text + _HUNYUAN_TOKEN * (rows + 2))


def _phi3_v(process: Callable[..., Any], config: Any) -> Cut:
    pixels, vision = process()["pixel_values"], config.vision_config
    rows, columns = (length // vision.image_size for length in pixels.shape[2:])
    side = vision.image_size // vision.patch_size // 2
    count = rows * side * (columns * side + 1) + 1 + side * (side + 1)
    # Microsoft's processor tokenizes the text after an image as a new text, with its own BOS.
    return Cut(pixels, (rows, columns), "<|image|>" * count + "<s>")


def _gemma3(process: Callable[..., Any], config: Any) -> Cut:
    tokens = "<image_soft_token>" * config.mm_tokens_per_image
    text = f"\n\n<start_of_image>{tokens}<end_of_image>\n\n"
    return Cut(process()["pixel_values"], (1, 1), text)


def _gemma3_fixed(config: Any) -> dict[str, Any]:
    side = config.vision_config.image_size
    return {"size": {"height": side, "width": side}, "do_resize": True, "do_pan_and_scan": False}


def _gemma4(process: Callable[..., Any], config: Any) -> Cut:
    made, pool = process(), config.vision_config.pooling_kernel_size
    columns, rows = (int(last) + 1 for last in made["image_position_ids"][0].max(0))
    patches = made["pixel_values"][0, : rows * columns]  # the rest is padding
    grid = rows // pool, columns // pool
    return Cut(patches.reshape(-1, 3), grid, f"<|image>{'<|image|>' * grid[0] * grid[1]}<image|>")


def _gemma4_fixed(config: Any) -> dict[str, Any]:
    vision = config.vision_config
    return {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}


def _mistral3(process: Callable[..., Any], config: Any) -> Cut:
    pixels, side = process()["pixel_values"], _mistral3_fixed(config)["patch_size"]
    rows, columns = (length // side for length in pixels.shape[2:])
    return Cut(
        pixels, (rows, columns), "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"
    )


def _mistral3_fixed(config: Any) -> dict[str, Any]:
    return {"patch_size": config.vision_config.patch_size * config.spatial_merge_size}


def _idefics3(process: Callable[..., Any], config: Any) -> Cut:
    made, vision = process(return_row_col_info=True), config.vision_config
    rows, columns = int(made["rows"][0][0]), int(made["cols"][0][0])
    tokens = "<image>" * ((vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2)
    edge, text = "<fake_token_around_image>", ""
    for row in range(1, rows + 1):
        text += "".join(f"{edge}<row_{row}_col_{n + 1}>{tokens}" for n in range(columns)) + "\n"
    text += "\n" * (rows > 0) + f"{edge}<global-img>{tokens}{edge}"
    return Cut(made["pixel_values"][0], (rows, columns), text)


def _idefics3_fixed(config: Any) -> dict[str, Any]:
    return {"max_image_size": {"longest_edge": config.vision_config.image_size}}


def _like_qwen(
    processor: str, token: str, frame: str, fixed: Callable[[Any], dict[str, Any]]
) -> Layout:
    limits = dict.fromkeys(("min_pixels", "max_pixels", "size"), _MOST_PIXELS)
    return Layout(processor, token, token, partial(_patches, token), fixed, limits, frame)


_QWEN = _like_qwen(
    "Qwen2VLImageProcessorPil", "<|image_pad|>", "<|vision_start|>{}<|vision_end|>", _frames_fixed
)
_GLM = _like_qwen(
    "Glm46VImageProcessorPil", "<|image|>", "<|begin_of_image|>{}<|end_of_image|>", _frames_fixed
)
_IDEFICS3 = Layout(
    "Idefics3ImageProcessorPil",
    "<image>",
    "<image>",
    _idefics3,
    _idefics3_fixed,
    {"size": _LONGEST_EDGE, "do_image_splitting": 1},
)
LAYOUTS = {
    "gemma3": Layout(
        "Gemma3ImageProcessorPil",
        "<start_of_image>",
        "<image_soft_token>",
        _gemma3,
        _gemma3_fixed,
        {},
    ),
    "gemma4": Layout(
        "Gemma4ImageProcessorPil",
        "<|image|>",
        "<|image|>",
        _gemma4,
        _gemma4_fixed,
        {"max_soft_tokens": 1120},
    ),
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm_ocr": _GLM,
    "hunyuan_vl": _like_qwen(
        "HunYuanVLImageProcessorPil",
        _HUNYUAN_TOKEN,
        "<｜hy_place▁holder▁no▁100｜>{}<｜hy_place▁holder▁no▁101｜>",
        _still_fixed,
    )._replace(cut=_hunyuan),
    "idefics3": _IDEFICS3,
    "mistral3": Layout(
        "PixtralImageProcessorPil",
        "[IMG]",
        "[IMG]",
        _mistral3,
        _mistral3_fixed,
        {"size": _LONGEST_EDGE},
    ),
    "paddleocr_vl": _like_qwen(
        "PaddleOCRVLImageProcessorPil",
        "<|IMAGE_PLACEHOLDER|>",
        "<|IMAGE_START|>{}<|IMAGE_END|>",
        _still_fixed,
    ),
    "phi3_v": Layout(
        None,
        "<|image|>",
        "<|image|>",
        _phi3_v,
        lambda config: {"tile_size": config.vision_config.image_size},
        {"num_crops": MOST_CROPS},
        "{}\n",
        costliest=(64, 64 * MOST_CROPS),
        numbered=r"<\|image_([0-9]+)\|>",
        leads=True,
        opening="<s>",
    ),
    "qwen2_5_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "smolvlm": _IDEFICS3._replace(processor="SmolVLMImageProcessorPil"),
}


def layout_of(checkpoint: Checkpoint) -> Layout | None:
    """None unless the model has a tower, and settings for preparing its images."""
    config = checkpoint.read_json("config.json")
    if not (config.get("vision_config") or config.get("img_processor")):
        return None
    own_file, shared_file = map(checkpoint.read_json, IMAGE_SETTINGS_FILES)
    if own_file or "image_processor" in shared_file:
        return LAYOUTS.get(config["model_type"])
    return None


def check_settings(layout: Layout, settings: Mapping[str, Any]) -> None:
    """Raises `ValueError` for `mm_processor_kwargs` that the tower or the memory could not take."""
    for name, value in settings.items():
        if (most := layout.limits.get(name)) is None:
            known = ", ".join(layout.limits) or "none"
            raise ValueError(
                f"mm_processor_kwargs cannot set {name!r:.60}: this model takes {known}"
            )
        numbers = value.values() if name == "size" and isinstance(value, Mapping) else [value]
        if not all(isinstance(each, int) and (most > 1) <= each <= most for each in numbers):
            wanted = f"whole numbers from 1 to {most:,}" if most > 1 else "true or false"
            raise ValueError(f"mm_processor_kwargs takes {wanted} for {name}")
