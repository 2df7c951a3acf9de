"""Two servers with every feature turned on at once, and what transformers and peft say to them."""

import base64
import io
import json
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoTokenizer

from guessing import pinned
from server.serving import SMALL, Server
from tiny_chat import TEMPLATE
from tiny_models import logprobs_of
from tiny_pooling import add_modules, change_json, save_decoder
from tiny_vision import Oracle, placeholder_of, random_image, save_tiny_vision_model

FAMILY, CONTEXT, QUEUE = "qwen3_vl", 512, 48
ADAPTERS = "first", "second", "third"  # The server starts with the first, and has slots for two.
POOLING_PATHS = "/v1/embeddings", "/classify", "/v1/score", "/v1/rerank"
IMAGES = [random_image(1), random_image(2), random_image(3, 20, 44)]
# Text parts are joined, and each image leaves its mark.
_CONTENT = (
    "{% if message.content is string or not message.content %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type != 'image' else 'MARK' }}"
    "{% endfor %}{% endif %}"
)
# So small that sequences wait, are chunked and are preempted, and both tiers evict, all the time.
_FLAGS = [
    *SMALL,
    f"--max-num-queued-reqs={QUEUE}",
    "--max-num-seqs=24",
    "--max-num-batched-tokens=128",
    "--block-size=16",
    "--kv-offloading-size=0.001",
    "--enable-training-routes",
    "--api-key=secret",
]
# A made-up adapter's path must not be looked up on the hub.
_OPTIONS = {
    "key": "secret",
    "env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "HF_HUB_OFFLINE": "1"},
}


@contextmanager
def busy_servers(folder):
    """A vision model with n-gram drafts and adapters, and a decoder that embeds."""
    torch.manual_seed(0)
    pooling = add_modules(save_decoder(folder / "embedder"), "lasttoken")
    judge = Judge(vision := _save_vision_model(folder / "generator"), pooling)
    paths = judge.save_adapters(folder)
    flags = [
        f"--max-model-len={CONTEXT}",
        f"--num-gpu-blocks-override={CONTEXT // 16}",
        f"--speculative-config={json.dumps(pinned(2, method='ngram')['speculative_config'])}",
        *("--enable-lora", "--max-loras=2", f"--lora-modules=first={paths['first']}"),
    ]
    with (
        Server(vision, *_FLAGS, *flags, **_OPTIONS) as generator,
        Server(pooling, *_FLAGS, "--num-gpu-blocks-override=12", **_OPTIONS) as embedder,
    ):
        yield SimpleNamespace(
            generator=generator.ready(), embedder=embedder.ready(), judge=judge, adapters=paths
        )


def _save_vision_model(folder):
    """It is greedy and brief by default, and has tools and reasoning."""
    save_tiny_vision_model(FAMILY, folder)
    content = _CONTENT.replace("MARK", placeholder_of(FAMILY))
    template = TEMPLATE.replace("{{ message.content }}", content)
    change_json(folder / "tokenizer_config.json", chat_template=template)
    change_json(folder / "generation_config.json", temperature=0, max_new_tokens=24)
    return folder


@cache
def showing(path, index):
    """A user's message with one of `IMAGES`, as that route takes it."""
    IMAGES[index].save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png"}
    part = {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "/v1/responses": {"type": "input_image", "image_url": url},
        "/v1/messages": {"type": "image", "source": source | {"data": data}},
    }[path]
    return {"role": "user", "content": [part]}


class Judge:
    def __init__(self, vision, pooling):
        self._oracle = Oracle(FAMILY, vision)
        self._embedder = AutoModel.from_pretrained(pooling)
        self._tokenizer = AutoTokenizer.from_pretrained(pooling)
        self.image_token = self._oracle.image_token_id
        self.logprobs, self.embedding = cache(self._logprobs), cache(self._embedding)

    def save_adapters(self, folder):
        """Returns each one's path."""
        config = LoraConfig(target_modules=r".*language_model.*\.(q|v|o|up)_proj", lora_alpha=16)
        self._peft = get_peft_model(self._oracle.model, config, ADAPTERS[0])
        for name in ADAPTERS[1:]:
            self._peft.add_adapter(name, config)
        for name, tensor in self._peft.named_parameters():
            if "lora_B" in name:
                tensor.data.normal_(0, 0.05)
        self._peft.eval().save_pretrained(folder, save_embedding_layers=False)
        return {name: str(folder / name) for name in ADAPTERS}

    @torch.no_grad()
    def _logprobs(self, adapter, prompt, answer):
        """Of the likeliest tokens, then of the chosen. `prompt` is tokens or an image's index."""
        oracle = self._oracle
        self._peft.set_adapter(adapter or ADAPTERS[0])
        with nullcontext() if adapter else self._peft.disable_adapter():
            if isinstance(prompt, int):
                messages = [{"role": "user", "content": [{"type": "image"}]}]
                options = {"tokenize": False, "add_generation_prompt": True}
                text = oracle.tokenizer.apply_chat_template(messages, **options)
                _, rows = oracle.logprobs(text, [IMAGES[prompt]], answer)
            else:
                oracle.model.model.rope_deltas = None
                rows = logprobs_of(oracle.model, list(prompt), list(answer))
        rows = rows[-len(answer) :]
        return rows.amax(1).tolist() + rows[range(len(answer)), list(answer)].tolist()

    @torch.no_grad()
    def _embedding(self, text):
        states = self._embedder(torch.tensor([self._tokenizer.encode(text)])).last_hidden_state
        return torch.nn.functional.normalize(states[0, -1], dim=0).numpy()
