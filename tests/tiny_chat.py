"""Small tokenizers and a chat template, which give a tiny model a text side without the hub."""

import json
from pathlib import Path

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from tokenizers.processors import TemplateProcessing

BOS, END = "<|bos|>", "<|im_end|>"
CONTEXT = 8192

TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call tools inside <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}
{%- if message.role not in ["system", "user", "assistant", "tool"] %}
{{- raise_exception("unknown role") }}
{%- endif %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}[{{ call.function.name }} {{ call.function.arguments.city }}]
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% else %}<think></think>
{% endif %}{% endif %}"""

_CORPUS = """\
A printer folds one sheet three times to make eight leaves, and calls the book an octavo.
The quick brown fox jumps over the lazy dog while the weather in Paris stays mild and sunny.
Hello there, world! Please answer the question about numbers, letters, names and cities.
Café, naïve, Zürich. 日本語の本を読む。 Привет, мир. Every token carries a little piece of text.
Servers stream their answers through sockets; clients read events until nothing remains.
"""


def byte_level_tokenizer() -> Tokenizer:
    """As in GPT-2, Llama 3 and Qwen. It has fewer tokens than the model, as Qwen's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=[BOS, "<|im_start|>", END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.post_processor = TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return tokenizer


def sentencepiece_tokenizer() -> Tokenizer:
    """As in Llama 2 and Mistral: a text's first space is dropped, and rare characters are bytes."""
    pieces = [BOS, END, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdé", "▁a", "▁ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens([BOS, END])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


def save_tiny_chat_model(folder: Path) -> Path:
    """A random Llama whose generation config makes it greedy and brief."""
    from tiny_models import save_tiny_model

    save_tiny_model("llama", folder, max_position_embeddings=CONTEXT)
    tokenizer = byte_level_tokenizer()
    generation = {
        "eos_token_id": tokenizer.token_to_id(END),
        "temperature": 0,
        "max_new_tokens": 24,
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return save_tokenizer(tokenizer, folder)


class Reference:
    """What transformers makes of a model, in float32."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def logprobs(self, tokens: list[int]):
        """[position, vocabulary]: the distribution of the token after each position."""
        import torch

        with torch.no_grad():
            return self._model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def chat_prompt(self, messages, **options) -> list[int]:
        return self.tokenizer.apply_chat_template(
            messages, return_dict=False, **{"add_generation_prompt": True, **options}
        )
