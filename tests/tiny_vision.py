"""Tiny random models that take images, and what transformers makes of the same images."""

# ruff: noqa: RUF001  (Hunyuan's tokens have wide bars)

import copy
import json
from functools import partial

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tiny_chat import byte_level_tokenizer, save_tokenizer
from tiny_models import random_model, tiny_config

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# fmt: off
_TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "patch_size": 4, "initializer_range": 0.1,
}
_QWEN_TOWER = {
    "depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": None, "initializer_range": 0.1,
}
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>", "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_SIZE = {"shortest_edge": 64, "longest_edge": 2560}
_QWEN = _QWEN_TOKENS, "Qwen2VL", {"patch_size": 4, "size": _QWEN_SIZE}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_TILE_TOKENS = {"image_token_id": "<image>"} | dict(enumerate([
    "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]))


def _mrope(*sections, share=1.0):
    return {"rope_parameters": {
        "rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections),
        "partial_rotary_factor": share,
    }}


_HYBRID = _mrope(3, 3, 2, share=0.25)
_GEMMA_4 = (
    _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128,
              "standardize": True},
    {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    "Gemma4", {"patch_size": 4, "max_soft_tokens": 70},
)
_GLM_TOKENS = {
    "image_token_id": "<|image|>", "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
}
_GLM = _GLM_TOKENS, "Glm46V", {"patch_size": 4, "size": _QWEN_SIZE | {"longest_edge": 5120}}
_GLM_TOWER, _NO_QK_NORM = _QWEN_TOWER | {"image_size": 20}, {"use_qk_norm": False}
_PADDLE_TOKENS = {
    "image_token_id": "<|IMAGE_PLACEHOLDER|>", "vision_start_token_id": "<|IMAGE_START|>",
    "vision_end_token_id": "<|IMAGE_END|>",
}
_HUNYUAN_TOKENS = {
    name: f"<｜hy_place▁holder▁no▁{number}｜>"
    for name, number in (("image_token_id", 102), ("im_start_id", 100), ("im_end_id", 101))
}
_XDROPE = {"rope_parameters": {
    "rope_type": "xdrope", "rope_theta": 10.0, "alpha": 4.0, "factor": 1.0,
    "xdrope_section": [4, 4, 4, 4],
}}
# The text model and its changes, the tower, the tokens, and the processor with its settings.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _HYBRID, _QWEN_TOWER, *_QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID, _QWEN_TOWER, *_QWEN),
    "qwen3_vl": (
        "qwen3", _mrope(6, 5, 5), _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}, *_QWEN,
    ),
    "qwen2_5_vl": (
        "qwen2", _mrope(2, 3, 3) | {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16},
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        *_QWEN,
    ),
    "paddleocr_vl": (
        "llama", _mrope(4, 6, 6) | {"use_bias": True}, _TOWER | {"image_size": 22},
        _PADDLE_TOKENS, "PaddleOCRVL", _QWEN[2],
    ),
    "glm_ocr": ("llama", _mrope(4, 6, 6), _QWEN_TOWER, *_GLM),
    "glm4v": ("glm4", {"head_dim": 16} | _mrope(1, 2, 1, share=0.5), _GLM_TOWER, *_GLM),
    "glm4v_moe": ("glm4_moe", _NO_QK_NORM | _mrope(2, 3, 3, share=0.5), _GLM_TOWER, *_GLM),
    "hunyuan_vl": (
        "llama", _XDROPE | {"tie_word_embeddings": True}, _TOWER | {"max_image_size": 44},
        _HUNYUAN_TOKENS, "HunYuanVL", _QWEN[2],
    ),
    "gemma3": (
        "gemma3_text", {}, _TOWER | {"image_size": 48, "vision_use_head": False},
        {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>",
         "eoi_token_index": "<end_of_image>"},
        "Gemma3", {"size": {"height": 48, "width": 48}},
    ),
    "gemma4": (
        "gemma4_text", {"use_bidirectional_attention": "vision", "pad_token_id": 0}, *_GEMMA_4,
    ),
    "gemma4-causal": ("gemma4_text", {"pad_token_id": 0}, *_GEMMA_4),
    "mistral3": (
        "mistral", {}, _TOWER | {"model_type": "pixtral", "image_size": 64},
        {"image_token_index": "[IMG]", 0: "[IMG_BREAK]", 1: "[IMG_END]"},
        "Pixtral", {"size": {"longest_edge": 48}, "patch_size": 4},
    ),
    "idefics3": ("llama", {}, _TOWER | {"image_size": 16}, _TILE_TOKENS, "Idefics3", _TILES),
    "smolvlm": ("llama", {}, _TOWER | {"image_size": 16}, _TILE_TOKENS, "SmolVLM", _TILES),
}
# fmt: on
# Transformers has no text generator for these, so the nearest one only lends them its sizes.
ONLY_WITH_TOWER = (
    "paddleocr_vl",
    "glm_ocr",
    "glm4v",
    "glm4v_moe",
    "hunyuan_vl",
    "qwen3_vl",
    "qwen2_5_vl",
)  # fmt: skip


def has_mrope(family):
    return "rope_parameters" in FAMILIES[family][1]


def placeholder_of(family):
    if has_mrope(family):
        return "{1}{0}{2}".format(*FAMILIES[family][3].values())
    return "<start_of_image>" if family == "gemma3" else next(iter(FAMILIES[family][3].values()))


def save_tiny_vision_model(family, folder, **sizes):
    text_type, changes, tower, tokens, processor, settings = FAMILIES[family]
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(list(tokens.values()))
    save_tokenizer(tokenizer, folder)
    stated = json.loads((file := folder / "tokenizer_config.json").read_text())
    template = TEMPLATE.replace("PLACEHOLDER", placeholder_of(family))
    file.write_text(json.dumps(stated | {"chat_template": template}))

    changes = copy.deepcopy(changes | sizes)
    rope = changes.pop("rope_parameters") if family in ONLY_WITH_TOWER else None
    text = tiny_config(text_type, max_position_embeddings=1024, **changes).to_dict()
    if rope:
        del text["model_type"]
        text["rope_parameters"] = rope
    ids = {key: tokenizer.token_to_id(each) for key, each in tokens.items() if isinstance(key, str)}
    own = {"mm_tokens_per_image": 36} if family == "gemma3" else {}
    if "out_hidden_size" in tower:
        tower = tower | {"out_hidden_size": text["hidden_size"]}
    config = AutoConfig.for_model(
        family.partition("-")[0], text_config=text, vision_config=dict(tower), **ids, **own
    )
    random_model(config, AutoModelForImageTextToText).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    return folder


def random_image(seed, width=50, height=30):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(values)


def _as_tencent_computes(model):
    """Transformers departs from Tencent's code, which vLLM 0.26 has, in these two places."""
    rotary, embeddings = model.language_model.rotary_emb, model.vision_tower.embeddings

    def by_frequency(values):  # transformers gives a pair's two channels different axes
        sections = values.split(rotary.mrope_section, -1)
        return torch.cat([each[axis] for axis, each in enumerate(sections)] * 2, -1)

    def stretched(_, rows, columns):  # transformers leaves out the 0.1
        edge = embeddings.position_edge
        table = embeddings.position_embedding.weight[1:].view(1, edge, edge, -1).movedim(3, 1)
        y, x = ((torch.arange(n) + 0.5) / (n + 0.1) * 2 - 1 for n in (int(rows), int(columns)))
        points = torch.cartesian_prod(y, x).flip(1)[None, None]
        return F.grid_sample(table, points, padding_mode="border", align_corners=False)[:, :, 0].mT

    rotary.recomposition_frequencies, embeddings.interpolate_pos_encoding = by_frequency, stretched


class Oracle:
    def __init__(self, family, folder):
        self.family, self.tokenizer = family, AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager"
        )
        self.image_token_id = self.model.config.image_token_id
        if family == "hunyuan_vl":
            _as_tencent_computes(self.model.model)
        name = f"{FAMILIES[family][4]}ImageProcessorPil"
        self.image_processor = getattr(transformers, name).from_pretrained(folder)

    def inputs(self, prompt, images):
        """From transformers' whole processor, where that can be made without torchvision."""
        if not images:
            return self.tokenizer(prompt, return_tensors="pt")
        if processor := self._processor():
            return processor(text=prompt, images=[images], return_tensors="pt")
        merged = {"patch_size": 8} if self.family == "mistral3" else {}
        made = dict(self.image_processor(images, return_tensors="pt", **merged))
        if merged:
            token, grids = "[IMG]", (made["image_sizes"] // 8).tolist()
            texts = [(token * width + "[IMG_BREAK]") * height for height, width in grids]
            texts = [text.removesuffix("[IMG_BREAK]") + "[IMG_END]" for text in texts]
        elif "image_grid_thw" in made:
            token = FAMILIES[self.family][3]["image_token_id"]
            texts = [token * int(grid.prod() // 4) for grid in made["image_grid_thw"]]
        else:
            token, counts = "<|image|>", made.pop("num_soft_tokens_per_image")
            texts = [f"<|image>{token * int(count)}<image|>" for count in counts]
        first, *pieces = prompt.split(token)
        rest = (text + piece for text, piece in zip(texts, pieces, strict=True))
        return made | dict(self.tokenizer(first + "".join(rest), return_tensors="pt"))

    def _processor(self):
        tokenizer = self.tokenizer
        if self.family in ("idefics3", "smolvlm"):
            return transformers.Idefics3Processor(self.image_processor, tokenizer, image_seq_len=4)
        if self.family == "gemma3":
            self._name_tokens("image_token", "boi_token", "eoi_token")
            return transformers.Gemma3Processor(
                self.image_processor, tokenizer, image_seq_length=36
            )
        if self.family == "hunyuan_vl":
            self._name_tokens("image_token", "image_start_token", "image_end_token")
            tokenizer.pad_token = tokenizer.eos_token
            processor = transformers.HunYuanVLProcessor(self.image_processor, tokenizer)
            return partial(processor, add_special_tokens=True)
        return None

    def _name_tokens(self, *names):
        for name, token in zip(names, FAMILIES[self.family][3].values(), strict=True):
            setattr(self.tokenizer, name, token)
            setattr(self.tokenizer, f"{name}_id", self.tokenizer.convert_tokens_to_ids(token))

    @torch.no_grad()
    def logprobs(self, prompt, images, answer):
        """The prompt's tokens, and the logprobs after each token of the prompt and the answer."""
        inputs = dict(self.inputs(prompt, images))
        prompt_ids = inputs["input_ids"][0].tolist()
        inputs["input_ids"] = ids = torch.tensor([prompt_ids + list(answer[:-1])])
        inputs["attention_mask"] = torch.ones_like(ids)
        kinds = (ids == self.image_token_id).long()
        inputs.pop("token_type_ids", None)
        if has_mrope(self.family) or self.family.startswith("gemma"):
            inputs["token_type_ids" if self.family == "gemma3" else "mm_token_type_ids"] = kinds
        self.model.model.rope_deltas = None
        return prompt_ids, self.model(**inputs, use_cache=False).logits[0].log_softmax(-1)
