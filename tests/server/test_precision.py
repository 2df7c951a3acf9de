"""A trained model, served in bfloat16, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from server.serving import Server

MODEL = "EleutherAI/pythia-14m"
PROMPTS = [
    "A sheet folded three times makes eight leaves, and printers called that format",
    "def mean(values):\n    return",
    "The river rose through the night, and by morning the lower town",
    "In the second experiment, we measured the",
]


@pytest.mark.hub
@pytest.mark.gpu
def test_as_close_to_float32_as_transformers_is():
    with Server(MODEL, "--dtype=bfloat16", "--num-gpu-blocks-override=64").ready() as server:
        choices = server.client.completions.create(
            model=MODEL, prompt=PROMPTS, max_tokens=100, seed=0, logprobs=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        ).choices  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def scored(dtype):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).cuda().eval()
        for prompt, choice in zip(PROMPTS, choices, strict=True):
            tokens = torch.tensor(tokenizer.encode(prompt) + choice.token_ids, device="cuda")
            with torch.no_grad():
                logprobs = model(tokens[None]).logits[0, :-1].float().log_softmax(1)
            yield logprobs.gather(1, tokens[1:, None])[-100:, 0].cpu()

    exact, rounded = (torch.cat(list(scored(dtype))) for dtype in (torch.float32, torch.bfloat16))
    ours = torch.tensor([value for choice in choices for value in choice.logprobs.token_logprobs])
    our_error, their_error = (ours - exact).abs().mean(), (rounded - exact).abs().mean()
    print(f"mean logprob error: {our_error:.4f}, against transformers' {their_error:.4f}")
    assert our_error <= 1.1 * their_error  # each is the mean of 400 rounding errors
