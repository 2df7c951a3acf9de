"""A tiny Phi-3.5-vision in the published layout, and its maths over transformers' CLIP and Phi-3.

Transformers has no class for the whole. This one places each token by its coordinates, and shares
no code with Octavo's.
"""

import json
import re

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers
from transformers import (
    AutoModel,
    CLIPVisionConfig,
    CLIPVisionModel,
    Phi3Config,
    Phi3ForCausalLM,
    PreTrainedTokenizerFast,
)

from tiny_chat import BOS, END, byte_level_tokenizer
from tiny_models import random_model, tiny_config

TILE, WIDTH, NUM_CROPS, PREFIX = 56, 64, 4, "model.vision_embed_tokens."
MEAN, STD = [0.48, 0.46, 0.41], [0.27, 0.26, 0.28]
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\n' + message['content'] + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
# fmt: off
CLIP = {
    "hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 1,
    "num_hidden_layers": 24, "image_size": TILE, "patch_size": 14, "hidden_act": "quick_gelu",
}
FIELDS = {
    "model_type": "phi3_v", "architectures": ["Phi3VForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_phi3_v.Phi3VConfig"},
    "_attn_implementation": "flash_attention_2",
    "embd_layer": {
        "embedding_cls": "image", "hd_transform_order": "sub_glb", "projection_cls": "mlp",
        "use_hd_transform": True, "with_learnable_separator": True,
    },
    "img_processor": {
        "name": "clip_vision_model", "model_name": "openai/clip-vit-large-patch14-336",
        "image_dim_out": WIDTH, "num_img_tokens": 4,
    },
}
# fmt: on


def save_tiny_phi3_v(folder, **sizes):
    core = Tokenizer.from_str(byte_level_tokenizer().to_str().replace(BOS, "<s>"))
    core.normalizer = normalizers.Prepend(" ")  # as the real one does after each special token
    core.add_special_tokens(["<|image|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=END, chat_template=TEMPLATE
    ).save_pretrained(folder)

    config = tiny_config("phi3", **{"sliding_window": 262144} | sizes)
    tensors, hidden = dict(random_model(config).state_dict()), config.hidden_size
    clip = random_model(CLIPVisionConfig(**CLIP), AutoModel).state_dict()
    tensors |= {f"{PREFIX}img_processor.vision_model.{name}": clip[name] for name in clip}
    shapes = {"glb_GN": (1, 1, 4 * WIDTH), "sub_GN": (1, 1, 1, 4 * WIDTH)}
    for index, inputs in ((0, 4 * WIDTH), (2, hidden)):
        shapes[f"img_projection.{index}.weight"] = hidden, inputs
        shapes[f"img_projection.{index}.bias"] = (hidden,)
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        scale = 1 if "GN" in name else shape[-1] ** -0.5
        tensors[PREFIX + name] = scale * torch.randn(shape, generator=generator)
    save_file(tensors, folder / "model.safetensors")

    stated = config.to_dict() | FIELDS
    rope = stated.pop("rope_parameters")
    stated |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    factors = {name: rope[name] for name in ("short_factor", "long_factor")}
    stated["rope_scaling"] = {"type": "su"} | factors
    settings = {"num_crops": NUM_CROPS, "image_mean": MEAN, "image_std": STD}
    (folder / "config.json").write_text(json.dumps(stated))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text('{"processor_class": "Phi3VProcessor"}')
    return folder


class Phi3VOracle:
    def __init__(self, folder):
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        self.image_token_id = self.tokenizer.convert_tokens_to_ids("<|image|>")
        stated = json.loads((folder / "config.json").read_text())
        text = {name: stated[name] for name in stated.keys() - FIELDS.keys()}
        text["rope_scaling"]["type"] = "longrope"
        self.model = Phi3ForCausalLM(Phi3Config(**text)).eval()
        self.clip = CLIPVisionModel(CLIPVisionConfig(**CLIP)).eval()
        tensors = load_file(folder / "model.safetensors")
        self.own = {name.removeprefix(PREFIX): each for name, each in tensors.items()}
        for module, prefix in ((self.model, ""), (self.clip, "img_processor.vision_model.")):
            module.load_state_dict({name: self.own[prefix + name] for name in module.state_dict()})

    def canvas(self, image):
        is_tall, (short, long) = image.height > image.width, sorted(image.size)
        along = NUM_CROPS
        while along * np.ceil(along / (long / short)) > NUM_CROPS:
            along -= 1
        size = along * TILE, int(along * TILE / (long / short))
        lying = np.asarray(image).swapaxes(0, 1) if is_tall else np.asarray(image)
        resized = PIL.Image.fromarray(lying).resize(size, PIL.Image.BILINEAR)
        canvas = PIL.Image.new("RGB", (size[0], int(np.ceil(size[1] / TILE)) * TILE), "white")
        canvas.paste(resized, (0, (canvas.height - size[1]) // 2))
        values = torch.tensor((np.asarray(canvas) / 255 - MEAN) / STD).float()
        return values.permute(2, 1, 0) if is_tall else values.permute(2, 0, 1)

    def tokens_of(self, canvas):
        """A token is a square of four patches, of 14 pixels each."""
        patches, tokens = {}, []
        for top in range(0, canvas.size(1), TILE):
            for left in range(0, canvas.size(2), TILE):
                tile = canvas[None, :, top : top + TILE, left : left + TILE]
                states = self.clip(tile, output_hidden_states=True).hidden_states[-2][0, 1:]
                for index, state in enumerate(states):
                    row, column = divmod(index, TILE // 14)
                    patches[top + 14 * row, left + 14 * column] = state
        for y in range(0, canvas.size(1), 28):
            for x in range(0, canvas.size(2), 28):
                tokens.append(torch.cat([patches[y + a, x + b] for a in (0, 14) for b in (0, 14)]))
            tokens.append(self.own["sub_GN"].flatten())
        return tokens

    def features(self, image):
        canvas = self.canvas(image)
        whole = F.interpolate(canvas[None], size=(TILE, TILE), mode="bicubic")[0]
        x = [*self.tokens_of(canvas), self.own["glb_GN"].flatten(), *self.tokens_of(whole)]
        first, second = (
            [self.own[f"img_projection.{index}.{part}"] for part in ("weight", "bias")]
            for index in (0, 2)
        )
        return F.linear(F.gelu(F.linear(torch.stack(x), *first)), *second)

    @torch.no_grad()
    def logprobs(self, prompt, images, answer):
        """Each text between two images is tokenized alone, and so begins with a BOS."""
        ids, *rest = map(self.tokenizer.encode, re.split(r"<\|image(?:_\d+)?\|>", prompt))
        placed = {}
        for image, text in zip(images, rest, strict=True):
            placed[len(ids)] = features = self.features(image)
            ids += [self.image_token_id] * len(features) + text
        hidden = self.model.model.embed_tokens(torch.tensor([ids + list(answer[:-1])]))
        for start, features in placed.items():
            hidden[0, start : start + len(features)] = features
        logits = self.model(inputs_embeds=hidden, use_cache=False).logits[0]
        if len(ids) <= (turn := self.model.config.original_max_position_embeddings) < len(logits):
            logits[:turn] = self.model(inputs_embeds=hidden[:, :turn], use_cache=False).logits[0]
        return ids, logits.log_softmax(-1)
