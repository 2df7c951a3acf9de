"""The limits that `octavo bench engine` reports against."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM
from octavo.bench.limits import ModelCost, least_work
from octavo.bench.routing import share_of_experts_read
from octavo.bench.workloads import WORKLOADS, Request
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.quantization import read_quantization
from octavo.models import read_family
from octavo_kernels.bench.hardware import Ceilings
from tiny_models import save_tiny_model, tiny_config

LLAMA = Path(__file__).parents[2] / "configs/shapes/llama-3.1-8b"


def cost_of(folder):
    family = read_family(Checkpoint.open(str(folder)))
    return ModelCost.of(*family.build_on_meta(torch.bfloat16), family)


def test_limits_agree_with_arithmetic_by_hand():
    model, ceilings = cost_of(LLAMA), Ceilings("", bytes_per_s=3e12, flop_per_s=7e14)
    layers, head, token_bytes = 6.98e9, 0.525e9, 32 * 8 * 128 * 2 * 2
    for name, seconds in {
        "single": 256 * (2 * (layers + head) + 256 * token_bytes) / 3e12,
        "prefill": (2 * layers * 8192 + 2 * 32 * 32 * 128 * 8192**2) / 7e14,
    }.items():
        least = sum(ceilings.least_seconds(*work) for work in least_work(WORKLOADS[name], model))
        assert least == pytest.approx(seconds, rel=2e-3)


def test_fp8_products_count_half():
    family = read_family(checkpoint := Checkpoint.open(str(LLAMA)))
    fp8 = read_quantization(checkpoint, "fp8", torch.device("cuda"))
    model = ModelCost.of(*family.build_on_meta(torch.bfloat16, fp8), family)
    [work] = least_work(WORKLOADS["prefill"], model)
    assert work.flop == pytest.approx(6.98e9 * 8192 + 2 * 32 * 32 * 128 * 8192**2, rel=2e-3)


def test_a_step_reads_the_experts_that_transformers_chooses(tmp_path):
    folder = save_tiny_model("qwen3_moe", tmp_path)
    llm = LLM(str(folder), skip_tokenizer_init=True, enforce_eager=True, num_gpu_blocks_override=16)
    prompts = torch.arange(10, 40).view(3, 10)
    requests = [Request(prompt, 2) for prompt in prompts.tolist()]
    share = share_of_experts_read(llm, requests, 8, temperature=0.0, top_p=1.0)

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.cat([prompts, model(prompts).logits[:, -1:].argmax(-1)], 1)
    layers = model(tokens, output_router_logits=True).router_logits
    counts = [len(each.view(3, 11, 8)[:, -1].topk(2).indices.unique()) for each in layers]
    assert share == pytest.approx(sum(counts) / len(counts) / 8)

    cost, config = cost_of(folder), model.config
    all_bytes = len(layers) * 8 * 3 * config.hidden_size * config.moe_intermediate_size * 2
    one, many = (list(least_work(WORKLOADS["batch4"], cost, s))[1] for s in (None, share))
    assert many.num_bytes - one.num_bytes == pytest.approx((share - 2 / 8) * all_bytes)


GEMMA_EXPERTS = {
    "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32,
}  # fmt: skip


@pytest.mark.parametrize(
    ("model_type", "changes", "share"),
    [
        ("mixtral", {}, 2 / 4),
        ("qwen3_moe", {}, 2 / 8),
        ("qwen3_5_moe_text", {}, 2 / 8),
        ("gpt_oss", {}, 2 / 4),
        ("deepseek_v3", {}, 3 / 8),
        ("gemma4_text", GEMMA_EXPERTS, 2 / 8),
    ],
)
def test_a_token_counts_only_its_own_experts_and_embeddings(tmp_path, model_type, changes, share):
    config = tiny_config(model_type, **changes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    expected = 0
    for name, tensor in parameters:
        if "embed_tokens_per_layer" in name:
            expected += tensor.size(1)
        elif "embed_tokens" not in name and "lm_head" not in name:
            expected += tensor.numel() * (share if ".experts." in name else 1)
    # A few numbers, such as a router's bias, are parameters here and buffers in transformers.
    assert cost_of(tmp_path).layer_weights == pytest.approx(expected, abs=10)
