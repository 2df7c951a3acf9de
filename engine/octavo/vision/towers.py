"""Transformers' own vision towers and projectors, behind one call."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.layers.images import Mrope, XdRope

Grid = tuple[int, int]


class Tower:
    """Made from the model's config in transformers. Every rank holds all of it."""

    mrope: Mrope | None = None
    # The layers in which an image's tokens also see its later ones: "all" or "windowed".
    bidirectional: str | None = None
    filler_id: int | None = None  # the token that the model looks up in an image's places
    modules: dict[str, nn.Module]  # by their names in the checkpoint
    published_names: ClassVar[dict[str, str]] = {}  # for parts of names that transformers changed

    def __init__(self, config: Any) -> None:
        self.config, self.vision = config, config.vision_config

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        """[tokens, hidden size] for the embeddings, then any to add after the first layers."""
        raise NotImplementedError

    def _class(self, name: str, model_type: str | None = None) -> Any:
        model_type = model_type or self.config.model_type
        module = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        return getattr(module, name)

    def _mrope(self, usual: Mrope) -> Mrope:
        """With the config's sections, if it states any."""
        rope = (text := self.config.text_config).rope_parameters
        sections = tuple(rope.get("mrope_section") or usual.sections)
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        count = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        if len(sections) < 3 or (sum(sections) != count and not usual.interleaved):
            raise ValueError(f"mrope_section in config.json must divide {count} among the axes")
        return replace(usual, sections=sections)

    def _patches(self, grid: Grid) -> Tensor:
        """[1, 3] on the host: an image's frames, rows and columns of patches."""
        return torch.tensor([[1, *(side * self.vision.spatial_merge_size for side in grid)]])

    def _run_packed(self, tower: nn.Module, pixels: Tensor, patches: Tensor) -> Any:
        # Every layer reads these on the host, which would otherwise wait for the device.
        bounds = torch.tensor([0, int(patches.prod())], dtype=torch.int32)
        return tower(pixels, patches.to(pixels.device), cu_seqlens=bounds)


class Qwen(Tower):
    """GLM's towers take the same call."""

    def __init__(self, config: Any, name: str, usual: Mrope) -> None:
        super().__init__(config)
        self.modules = {"visual": self._class(name)(self.vision)}
        self.mrope = self._mrope(usual)

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        frames = pixels[:, :, None].expand(-1, -1, self.vision.temporal_patch_size, -1)
        made = self._run_packed(self.modules["visual"], frames.flatten(1), self._patches(grid))
        return [made.pooler_output, *made.get("deepstack_features", ())]


class Glm4V(Qwen):
    def __init__(self, config: Any, name: str) -> None:
        super().__init__(config, name, Mrope((8, 12, 12)))
        # The position embedding takes the image's length on the device, or as a list.
        self.modules["visual"].get_submodule("embeddings").register_forward_pre_hook(
            lambda _, given: (given[0], given[1].tolist(), *given[2:])
        )


class PaddleOcr(Tower):
    published_names: ClassVar = {"projector": "mlp_AR"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.modules = {
            "visual": self._class("PaddleOCRVisionModel")(self.vision),
            "projector": self._class("PaddleOCRProjector")(config),
        }
        self.mrope = self._mrope(Mrope((16, 24, 24)))

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        (tower, projector), patches = self.modules.values(), self._patches(grid)
        squares = pixels.unflatten(2, (self.vision.patch_size, -1))
        made = self._run_packed(tower, squares[None], patches)
        return [projector(made.last_hidden_state, patches)]


class Hunyuan(Tower):
    published_names: ClassVar = {
        "vision_tower": "vit",
        "layer_norm1": "input_layernorm",
        "layer_norm2": "post_attention_layernorm",
        "fc1": "dense_h_to_4h",
        "fc2": "dense_4h_to_h",
        "patch_merger": "perceive",
        "proj_conv": "proj.0",
        "proj_out": "proj.2",
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        tower = self._class("HunYuanVLVisionTransformer")(self.vision)
        self._embeddings = tower.embeddings
        self._embeddings.interpolate_pos_encoding = self._position_embeddings
        self.modules = {"vision_tower": tower}
        self.mrope = self._mrope(XdRope(()))

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        made = self.modules["vision_tower"](pixels.flatten(1), self._patches(grid))
        return [made.pooler_output[0]]

    def _position_embeddings(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """Tencent's code stretches the position table a tenth of a patch further than the image.

        transformers leaves that tenth out, which moves the far patches' embeddings.
        """
        edge = self._embeddings.position_edge
        table = self._embeddings.position_embedding.weight[1:].T.reshape(1, -1, edge, edge)
        factors = [(int(count) + 0.1) / edge for count in (rows, columns)]
        stretched = F.interpolate(table.float(), None, factors, self.vision.interpolate_mode)
        return stretched.flatten(2).mT.to(patches.dtype)


class Gemma3(Tower):
    bidirectional = "all"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision.vision_use_head = False  # Its output is never read.
        self.modules = {
            "vision_tower": self._class("SiglipVisionModel", "siglip")(self.vision),
            "multi_modal_projector": self._class("Gemma3MultiModalProjector")(config),
        }

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        tower, projector = self.modules.values()
        return [projector(tower(pixels).last_hidden_state)[0]]


class Gemma4(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        text = config.text_config
        self.modules = {
            "vision_tower": self._class("Gemma4VisionModel")(self.vision),
            "embed_vision": self._class("Gemma4MultimodalEmbedder")(self.vision, text),
        }
        self.bidirectional = "windowed" if text.use_bidirectional_attention == "vision" else None
        self.filler_id = text.pad_token_id

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        tower, projector = self.modules.values()
        rows, columns = (torch.arange(side * self.vision.pooling_kernel_size) for side in grid)
        places = torch.cartesian_prod(rows, columns).flip(1).to(pixels.device)
        made = tower(pixels.view(1, len(places), -1), places[None])
        return [projector(made.last_hidden_state)]


class Mistral3(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.modules = {
            "vision_tower": self._class("PixtralVisionModel", "pixtral")(self.vision),
            "multi_modal_projector": self._class("Mistral3MultiModalProjector")(config),
        }

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        tower, projector = self.modules.values()
        sizes, layers = torch.tensor([pixels.shape[2:]]), self.config.vision_feature_layer
        if layers == -1:  # The other layers' outputs need not be kept.
            return [projector(tower(pixels, sizes).last_hidden_state[0], sizes)]
        states = tower(pixels, sizes, output_hidden_states=True).hidden_states
        layers = [layers] if isinstance(layers, int) else layers
        return [projector(torch.cat([states[layer][0] for layer in layers], 1), sizes)]


class Idefics3(Tower):
    def __init__(self, config: Any, name: str) -> None:
        super().__init__(config)
        self.modules = {
            "vision_model": self._class(f"{name}VisionTransformer")(self.vision),
            "connector": self._class(f"{name}Connector")(config),
        }

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        tower, connector = self.modules.values()
        return [connector(tower(pixels).last_hidden_state).flatten(0, 1)]


class Phi3V(Tower):
    """CLIP sees each tile, and the whole image shrunk to one. Four patches make a token."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        merged, hidden = 4 * self.vision.hidden_size, config.hidden_size
        self._clip = self._class("CLIPVisionModel", "clip")(self.vision)
        self._projection = nn.Sequential(
            nn.Linear(merged, hidden), nn.GELU(), nn.Linear(hidden, hidden)
        )
        self._separators = nn.ParameterDict(
            {"sub_GN": torch.empty(1, 1, 1, merged), "glb_GN": torch.empty(1, 1, merged)}
        )
        self.modules = {
            "vision_embed_tokens.img_processor": self._clip,
            "vision_embed_tokens.img_projection": self._projection,
            "vision_embed_tokens": self._separators,
        }

    def __call__(self, pixels: Tensor, grid: Grid) -> list[Tensor]:
        side = self.vision.image_size
        whole = F.interpolate(pixels.float(), (side, side), mode="bicubic").to(pixels.dtype)
        tiles = pixels.view(3, grid[0], side, grid[1], side).permute(1, 3, 0, 2, 4).flatten(0, 1)
        patches = self._clip(torch.cat([tiles, whole])).last_hidden_state[:, 1:]
        between = self._separators["glb_GN"][0]
        parts = self._in_rows(patches[:-1], grid), between, self._in_rows(patches[-1:], (1, 1))
        return [self._projection(torch.cat(parts))]

    def _in_rows(self, patches: Tensor, grid: Grid) -> Tensor:
        """The tokens row by row across all tiles, with a separator after each row."""
        side = self.vision.image_size // self.vision.patch_size // 2
        squares = patches.reshape(*grid, side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        rows = squares.reshape(grid[0] * side, grid[1] * side, -1)
        ends = self._separators["sub_GN"][0].expand(len(rows), 1, -1)
        return torch.cat([rows, ends], 1).flatten(0, 1)


def _like_qwen(name: str, *sections: int, interleaved: bool = False) -> Callable[[Any], Tower]:
    return lambda config: Qwen(config, name, Mrope(sections, interleaved))


TOWERS: dict[str, Callable[[Any], Tower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm4v": lambda config: Glm4V(config, "Glm4vVisionModel"),
    "glm4v_moe": lambda config: Glm4V(config, "Glm4vMoeVisionModel"),
    "glm_ocr": _like_qwen("GlmOcrVisionModel", 8, 12, 12),
    "hunyuan_vl": Hunyuan,
    "idefics3": lambda config: Idefics3(config, "Idefics3"),
    "mistral3": Mistral3,
    "paddleocr_vl": PaddleOcr,
    "phi3_v": Phi3V,
    "qwen2_5_vl": _like_qwen("Qwen2_5_VisionTransformerPretrainedModel", 16, 24, 24),
    "qwen3_5": _like_qwen("Qwen3_5VisionModel", 11, 11, 10, interleaved=True),
    "qwen3_5_moe": _like_qwen("Qwen3_5MoeVisionModel", 11, 11, 10, interleaved=True),
    "qwen3_vl": _like_qwen("Qwen3VLVisionModel", 24, 20, 20, interleaved=True),
    "smolvlm": lambda config: Idefics3(config, "SmolVLM"),
}
