"""Quantized weights: rounded at load, held as codes on a GPU, or refused by name."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.errors import StartupError
from octavo.loading.quantization import read_quantization
from octavo.messages import EngineRequest, Sampling
from quantized_files import publish, publish_gpt_oss, publish_scaled, publish_v3
from tiny_models import logprobs_of, save_tiny_model

PROMPT = random.Random(0).choices(range(3, 500), k=150)


def compressed_tensors(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def errors(engine, oracle):
    spec = EngineRequest(0, PROMPT, 8, Sampling(temperature=0), logprobs=0, prompt_logprobs=0)
    answer = run(engine, [spec])[0]
    tokens = torch.tensor(PROMPT[1:] + answer.tokens)
    expected = logprobs_of(oracle, PROMPT, answer.tokens).gather(1, tokens[:, None])[:, 0]
    ours = [entry.logprob for entry in answer.start.prompt_logprobs + answer.logprobs]
    return (torch.tensor(ours) - expected).abs()


def test_fp8_at_load_rounds_each_row_of_the_layers_alone(tmp_path):
    engine = start_engine(save_tiny_model("qwen3", tmp_path), quantization="fp8", device="cpu")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    assert errors(engine, oracle).max() > 0.01
    for name, weight in oracle.named_parameters():
        weight.data = publish_scaled(name, weight.data, by_channel=True)[1]
    assert errors(engine, oracle).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "stated", "publish_tensor"),
    [
        ("llama", {"quant_method": "fp8"}, partial(publish_scaled, by_channel=False)),
        (
            "llama",
            compressed_tensors(type="float", strategy="channel"),
            partial(publish_scaled, by_channel=True),
        ),
        ("qwen3_moe", {"quant_method": "fp8", "weight_block_size": [128, 128]}, publish_v3),
        ("gpt_oss", {"quant_method": "mxfp4"}, publish_gpt_oss),
    ],
    ids=["tensor", "channel", "blocks", "mxfp4"],
)
def test_a_gpu_computes_from_the_published_codes(model_type, stated, publish_tensor, tmp_path):
    plain = save_tiny_model(model_type, tmp_path / "plain", hidden_size=256, initializer_range=0.06)
    published = shutil.copytree(plain, tmp_path / "published")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": stated}
    (published / "config.json").write_text(json.dumps(config))
    publish(plain, published, publish_tensor)
    engine = start_engine(published, dtype="bfloat16", enforce_eager=True)
    mlp = engine._runner._model.layers[-1].mlp
    assert (mlp.down.weight if model_type == "llama" else mlp.experts.down).codes.itemsize == 1
    found = errors(engine, AutoModelForCausalLM.from_pretrained(plain).eval())
    assert found.median() < 0.03 and found[-7:].median() < 0.1


@pytest.mark.parametrize(
    ("stated", "asked", "words"),
    [
        ({"quant_method": "gptq"}, None, "quantized with gptq"),
        ({"quant_method": "modelopt"}, None, "quantized with modelopt"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "fp8 of type e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, None, r"blocks of \[1, 32\]"),
        (compressed_tensors(type="int", num_bits=4, strategy="group"), None, "int4 by group"),
        (compressed_tensors(type="int", strategy="channel"), None, "int8 by channel"),
        (compressed_tensors(type="float", num_bits=4), None, "float4"),
        ({"quant_method": "mxfp4"}, "fp8", "fp8 does not fit a checkpoint .* mxfp4"),
        (None, "mxfp4", "mxfp4 cannot be applied at load"),
    ],
)
def test_other_schemes_are_refused_by_name(stated, asked, words):
    with pytest.raises(StartupError, match=words):
        read_quantization({"quantization_config": stated}, asked, torch.device("cpu"))
