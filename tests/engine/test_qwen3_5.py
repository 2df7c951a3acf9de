"""Qwen3.5 as it is published, and the saved states that its prefix hits resume from."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from driving import run, start_engine
from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheConfig
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest, Sampling
from octavo.models import read_family
from tiny_models import logprobs_of, random_model, tiny_config

SHAPE_4B = Path(__file__).parents[2] / "configs/shapes/qwen3.5-4b"
TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
UNQUANTIZED = "in_proj_a", "in_proj_b", "mlp.gate.", "shared_expert_gate", "embed_tokens"


def request(prompt, max_tokens=6, number=0):
    return EngineRequest(number, prompt, max_tokens, Sampling(temperature=0), logprobs=3)


def words(count):
    return random.Random(count).choices(range(3, 400), k=count)


def assert_like(model, spec, answer):
    expected = logprobs_of(model.eval(), spec.prompt, answer.tokens)[-spec.max_tokens :]
    ours = torch.tensor([entry.top_logprobs for entry in answer.logprobs])
    torch.testing.assert_close(ours, expected.topk(3).values, atol=3e-4, rtol=0)


def save_as_published(model_type, folder, fp8=False, **changes):
    """Inside the multimodal model, with fused experts and a head that guesses ahead."""
    text = tiny_config(f"{model_type}_text", **changes).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=dict(TOWER))
    model = random_model(config, AutoModelForImageTextToText)
    tensors = dict(model.state_dict()) | {"mtp.fc.weight": torch.ones(2, 2)}
    if fp8:
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        for name, weight in model.state_dict().items():
            if "language_model" in name and weight.ndim == 2:
                tensors |= {} if any(part in name for part in UNQUANTIZED) else in_fp8(name, weight)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model


def in_fp8(name, weight):
    """The checkpoint's tensors, with a scale for each block. `weight` becomes what they hold."""
    blocks = weight.view(len(weight) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    blocks.copy_(codes.float() * scales)
    return {name: codes.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0].clone()}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
        ("qwen3_5_moe", {"shared_expert_intermediate_size": 32}),  # joins the others' stack
    ],
)
def test_the_published_form_in_chunks_that_end_anywhere(model_type, changes, tmp_path):
    model = save_as_published(model_type, tmp_path, **changes)
    # Without prefix caching, nothing moves a chunk's end to a block boundary.
    engine = start_engine(tmp_path, max_num_batched_tokens=71, enable_prefix_caching=False)
    specs = [request(words(length), number=length) for length in (2, 68, 150, 3)]
    answers = run(engine, specs)
    for spec in specs:
        assert_like(model, spec, answers[spec.id])


def test_fp8_with_the_small_projections_left_alone(tmp_path):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "linear_value_head_dim": 32}
    sizes["layer_types"] = ["linear_attention", "full_attention"]
    sizes["linear_key_head_dim"] = 32
    model, spec = save_as_published("qwen3_5", tmp_path, fp8=True, **sizes), request(words(40))
    assert_like(model, spec, run(start_engine(tmp_path), [spec])[0])


@pytest.mark.parametrize("max_deferred", [0, 3], ids=["as on a CPU", "as on a GPU"])
def test_a_second_turn_resumes_from_saved_state(max_deferred, tmp_path, monkeypatch):
    monkeypatch.setattr(CacheConfig, "max_deferred", max_deferred)
    model, engine = save_as_published("qwen3_5", tmp_path), start_engine(tmp_path)
    first = request(words(300), max_tokens=30)
    assert_like(model, first, answer := run(engine, [first])[0])
    chat = first.prompt + answer.tokens
    # Some templates repeat the answer as it was made, and some change how it begins.
    for history, num_cached in ((chat, 320), (first.prompt[:-3], 256)):
        second = request(history + words(20))
        answer = run(engine, [second])[0]
        assert answer.start.num_cached_tokens == num_cached
        assert_like(model, second, answer)


def family_of(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_family(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    "fields",
    [
        json.loads((SHAPE_4B / "config.json").read_text()),
        {"model_type": "qwen3_5", "text_config": {"full_attention_interval": 3}},
        {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4},
    ],
    ids=["4b", "dense", "moe"],
)
def test_defaults_and_sizes_agree_with_transformers(fields, tmp_path):
    ours = family_of(tmp_path, **fields)
    theirs = AutoConfig.from_pretrained(tmp_path).get_text_config()
    for name in ("rope_theta", "partial_rotary_factor"):
        assert getattr(ours.rope_parameters, name) == theirs.rope_parameters[name]
    assert ours.max_position_embeddings == theirs.max_position_embeddings
    attends = [ours.attends(layer) for layer in range(ours.num_hidden_layers)]
    assert attends == [kind == "full_attention" for kind in theirs.layer_types]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs, dtype=torch.float32)
    assert ours.build_on_meta(torch.float32)[0].num_bytes == 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_act": "gelu"}, "sets hidden_act"),
        ({"layer_types": ["linear_attention"]}, "layer_types is shorter"),
        ({"linear_num_key_heads": 5}, "linear attention is not supported"),
        ({"linear_value_head_dim": 256}, "linear attention is not supported"),
        ({"num_experts": 4}, "top_k must be from 1 to 4"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        family_of(tmp_path, model_type="qwen3_5_moe_text", **fields).build_on_meta(torch.float32)
