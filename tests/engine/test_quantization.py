"""Quantized weights: rounded at load, held as codes on a GPU, or refused by name."""

import json
import random
from contextlib import suppress
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from low_bit_files import PROJECTIONS, by_module, gptq
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.quantization import read_quantization
from octavo.loading.tensors import StoredTensors
from octavo.messages import EngineRequest, Sampling
from octavo.options import QUANTIZATIONS
from quantized_files import (
    FP8,
    hold_as_codes,
    publish_gpt_oss,
    publish_scaled,
    publish_v3,
    published_copy,
)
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
    published = published_copy(plain, stated, publish_tensor)
    engine = start_engine(published, dtype="bfloat16", enforce_eager=True)
    mlp = engine._executor.model.layers[-1].mlp
    assert (mlp.down.weight if model_type == "llama" else mlp.experts.down).codes.itemsize == 1
    found = errors(engine, AutoModelForCausalLM.from_pretrained(plain).eval())
    assert found.median() < 0.03 and found[-7:].median() < 0.1


def test_fp8_inputs_are_rounded_by_token(tmp_path, monkeypatch):
    hold_as_codes(monkeypatch, rounds_inputs=True)
    engine = start_engine(save_tiny_model("llama", tmp_path), quantization="fp8", device="cpu")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    for name, weight in oracle.named_parameters():
        weight.data = publish_scaled(name, weight.data, by_channel=True)[1]
    unrounded = errors(engine, oracle)

    def rounded(module, inputs):
        scales = inputs[0].abs().amax(-1, True) / 448
        return (inputs[0] / scales).to(FP8).float() * scales

    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    # A value on the edge between two codes may fall either way, and then disturbs later tokens.
    assert errors(engine, oracle).mean() < 0.3 * unrounded.mean()


def quantization_of(folder, stated, asked=None, **fields):
    (folder / "config.json").write_text(json.dumps({"quantization_config": stated} | fields))
    return read_quantization(Checkpoint.open(str(folder)), asked, torch.device("cpu"))


def stored(folder, stated, **tensors):
    save_file({f"x.{key}": each for key, each in tensors.items()}, folder / "x.safetensors")
    return StoredTensors([folder / "x.safetensors"], quantization_of(folder, stated))


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    "shape", [(32, 4096), (2, 256), (256, 64), (128, 128), (1, 300), (3, 2, 256), (2, 256, 2)]
)
def test_block_scales_are_never_taken_for_those_of_rows(shape, declared, tmp_path):
    *outer, rows, width = shape
    codes = torch.randn(shape).to(FP8)
    scales = torch.rand(*outer, -(-rows // 128), -(-width // 128))
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128] if declared else None}
    matrix = stored(tmp_path, stated, weight=codes, weight_scale_inv=scales).read("x.weight")
    spread = scales[..., torch.arange(rows) // 128, :][..., torch.arange(width) // 128]
    assert torch.equal(matrix.dequantize(torch.float32), codes.float() * spread)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq"}
MXFP4 = {"quant_method": "mxfp4"}
CODES = torch.ones(64, 64).to(FP8)
BYTES = torch.ones(64, 32, dtype=torch.uint8)


def in_gptq(**changes):
    tensors = gptq()("x", torch.randn(64, 64))[0] | changes
    return {key: each.contiguous() for key, each in tensors.items() if each is not None}


@pytest.mark.parametrize(
    ("stated", "tensors", "words"),
    [
        ({"quant_method": "fp8"}, {"weight": CODES}, "has no x.weight_scale_inv"),
        ({"quant_method": "fp8"}, {"weight": CODES, "weight_scale": torch.ones(1, 64)}, "64, 1"),
        (None, {"weight": CODES, "weight_scale": torch.ones(1)}, "F8_E4M3 .*, where floats"),
        ({"quant_method": "fp8"}, {"weight": BYTES, "scale": torch.ones(64, 2)}, "where floats"),
        (MXFP4, {"weight": BYTES, "scale": torch.ones(2, 64)}, r"x.scale is F32 \[2, 64\]"),
        (MXFP4, {"weight": BYTES, "scale": torch.full((64, 2), 3.0)}, "no powers of two"),
        (GPTQ | {"group_size": 64}, in_gptq(), r"x.scales is F16 \[2, 64\]"),
        (GPTQ | {"bits": 8}, in_gptq(), "belongs to these weights"),
        (AWQ | {"group_size": 32}, in_gptq(), "belongs to these weights"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, in_gptq(), "declared symmetric"),
        (GPTQ | {"desc_act": True}, in_gptq(g_idx=None), "has no x.g_idx"),
        (GPTQ, in_gptq(g_idx=torch.zeros(64).int()), "32 inputs in each group"),
        (GPTQ, in_gptq(weight=torch.ones(64, 64)), "holds x.weight twice"),
    ],
)
def test_tensors_that_contradict_the_configuration_are_named(stated, tensors, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        tensors = stored(tmp_path, stated, **tensors)
        tensors.by_name["x.weight"].check((64, 64), floats=True)
        tensors.read("x.weight")


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_v1_keeps_a_zero_point_of_0(bits, tmp_path):
    weight = torch.randn(64, 64)
    weight[::3] = weight[::3].abs()
    tensors, values = gptq(bits, symmetric=False)("x", weight)
    stated = GPTQ | {"bits": bits, "sym": False}
    matrix = stored(tmp_path, stated, **in_gptq(**tensors)).read("x.weight")
    assert matrix.zeros.min() == 0 and torch.equal(matrix.dequantize(torch.float32), values)


def test_gptq_turns_the_transposed_weights_of_gpt2_round(tmp_path, monkeypatch):
    def write(module, weight):
        tensors, values = gptq()(module, weight.T)
        return tensors, values.T

    plain = save_tiny_model("gpt2", tmp_path / "plain")
    published = published_copy(plain, GPTQ, by_module({r".*\.c_\w+$": write}))
    hold_as_codes(monkeypatch)
    oracle = AutoModelForCausalLM.from_pretrained(plain).eval()
    assert errors(start_engine(published, device="cpu"), oracle).max() < 1e-3


def test_experts_in_activation_order_run_only_as_floats(tmp_path, monkeypatch):
    plain = save_tiny_model("mixtral", tmp_path / "plain", num_hidden_layers=1)
    writers = by_module({PROJECTIONS: gptq(shuffle=str)})
    published = published_copy(plain, GPTQ | {"desc_act": True}, writers)
    oracle = AutoModelForCausalLM.from_pretrained(plain).eval()
    assert errors(start_engine(published, device="cpu"), oracle).max() < 1e-3
    hold_as_codes(monkeypatch)
    (published / "model.safetensors").unlink()  # as before the download
    with pytest.raises(StartupError, match=r"activation order \(desc_act\) in its experts"):
        start_engine(published, device="cpu")


def test_dummy_routers_have_no_bias(tmp_path):
    engine = start_engine(save_tiny_model("gpt_oss", tmp_path), load_format="dummy", device="cpu")
    mlp = engine._executor.model.layers[0].mlp
    assert mlp.experts.down_bias.any() and not mlp.router.bias.any()


@pytest.mark.parametrize("asked", [name for name in QUANTIZATIONS if name != "fp8_per_channel"])
def test_each_name_for_the_flag_fits_some_checkpoint(asked, tmp_path):
    fitting = 0
    for method in ("mxfp4", "awq", "gptq", "auto-round", "compressed-tensors", "modelopt"):
        with suppress(StartupError):
            fitting += bool(quantization_of(tmp_path, {"quant_method": method, "bits": 4}, asked))
    assert fitting == (2 if asked == "moe_wna16" else 1)


@pytest.mark.parametrize(
    ("stated", "asked", "words"),
    [
        ({"quant_method": "bitsandbytes"}, None, "quantized with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, None, "an unnamed method"),
        ({"quant_method": "gptq"}, None, "gptq in a form that cannot be read .*bits"),
        (GPTQ | {"bits": 3}, None, "gptq in 3 bits"),
        (GPTQ | {"dynamic": {".*q_proj": {"bits": 2}}}, None, "gptq in 2 bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, None, "pattern .* is broken"),
        (GPTQ | {"group_size": 96}, None, "gptq in groups of 96"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "gptq in the marlin layout"),
        (GPTQ | {"rotation": "hadamard"}, None, "gptq's rotation"),
        (AWQ | {"version": "GEMV"}, None, "awq in the gemv layout"),
        (AWQ | {"bits": 8}, None, "awq in 8 bits"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, None, "type mx_fp"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, None, "modelopt W4A8_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "fp8 of type e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 24]}, None, "groups of 24"),
        (compressed_tensors(type="int", num_bits=2), None, "integers in 2 bits"),
        (compressed_tensors(type="float", num_bits=6, group_size=32), None, "float6 by group"),
        (compressed_tensors(type="float", symmetric=False), None, "asymmetric float8"),
        (compressed_tensors() | {"format": "marlin-24"}, None, "marlin-24 layout"),
        (compressed_tensors() | {"transform_config": {"a": 1}}, None, "with transforms"),
        (MXFP4, "fp8", "fp8 does not fit a checkpoint .* mxfp4"),
        (GPTQ, "awq_marlin", "awq_marlin does not fit a checkpoint .* gptq"),
        (None, "mxfp4", "mxfp4 cannot be applied at load"),
    ],
)
def test_other_schemes_are_refused_by_name(stated, asked, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        quantization_of(tmp_path, stated, asked)
