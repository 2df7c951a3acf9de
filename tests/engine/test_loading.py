"""Checkpoints as they are published, the plan that is printed, and what is said when they fail."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from driving import run, start_engine
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest, Sampling
from octavo.models import read_family
from tiny_models import save_tiny_model

SIZES = {
    "vocab_size": 64,
    "hidden_size": 1024,
    "intermediate_size": 8,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def answer_of(folder, **options):
    spec = EngineRequest(0, [5, 6, 7], 10, Sampling(temperature=0))
    return run(start_engine(folder, enforce_eager=True, **options), [spec])[0].tokens


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def test_shards_and_leftover_buffers_load_like_one_clean_file(folder, tmp_path):
    expected = answer_of(folder)
    sharded = save_tiny_model("llama", tmp_path / "sharded", max_shard_size="100KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert answer_of(sharded) == expected
    change_tensors(folder, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert answer_of(folder) == expected


def test_dummy_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    assert len(answer_of(folder, load_format="dummy")) == 10


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gpt_neox"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"torch_dtype": "bfloat16", "use_sliding_window": True, "rope_scaling": None},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        {"rope_theta": 500000, "rotary_emb_base": 500000},
    ],
)
def test_defaults_and_older_names_agree_with_transformers(model_type, fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | SIZES | fields))
    ours, theirs = read_family(Checkpoint.open(str(tmp_path))), AutoConfig.from_pretrained(tmp_path)
    derived = {
        "dtype",
        "wrapped",
        "rope_parameters",
        "head_dim",
        "num_key_value_heads",
        "layer_types",
        "sliding_window",
    }
    for name in set(ours.__struct_fields__) - derived:
        assert getattr(ours, name) == getattr(theirs, name, False), name
    assert ours.dtype == (theirs.dtype and str(theirs.dtype).removeprefix("torch."))
    for name, value in theirs.rope_parameters.items():
        if name not in ("type", "partial_rotary_factor"):
            assert getattr(ours.rope_parameters, name) == value, name
    layers = ours.sketch(torch.float32)[1].paged
    assert layers[0].attention.geometry.num_kv_heads == getattr(theirs, "num_key_value_heads", 32)
    assert layers[0].attention.geometry.head_dim == getattr(theirs, "head_dim", 32)
    if model_type.startswith("qwen"):
        expected = [4096 * (kind == "sliding_attention") for kind in theirs.layer_types]
        assert [ours.window(layer) for layer in range(30)] == expected


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "Longest context: 512 tokens (the model's limit)"),
        ({"max_model_len": 100}, "Longest context: 100 tokens (as asked)"),
        (
            {"num_gpu_blocks_override": 3},
            "192 tokens (all that the pool holds; the model's limit is 512)",
        ),
    ],
)
def test_the_plan_says_where_the_context_comes_from(original, options, line, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("octavo"), "propagate", True)
    with caplog.at_level(logging.INFO, "octavo"):
        start_engine(original, enforce_eager=True, **options)
    assert line in caplog.text


def cut_off(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_off, "model.safetensors is cut off"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read"),
        (
            lambda f: change_tensors(f, **{"model.norm.weight": None}),
            "lacks the tensor model.norm.weight",
        ),
        (lambda f: change_tensors(f, extra=torch.ones(1)), "unexpected tensor extra"),
        (lambda f: change_config(f, intermediate_size=96), r"where floats of shape \[.*96"),
        (lambda f: change_config(f, hidden_size="wide"), "invalid .*hidden_size"),
        (
            lambda f: change_config(f, model_type="bert", architectures=["BertModel"]),
            "a BertModel model",
        ),
        (
            lambda f: change_config(f, architectures=["LlamaForSequenceClassification"]),
            "text generator",
        ),
        (
            lambda f: change_config(f, quantization_config={"quant_method": "awq"}),
            "quantized with awq",
        ),
        (
            lambda f: change_config(f, rope_scaling={"type": "dynamic"}),
            "'dynamic' is not supported",
        ),
        (lambda f: change_config(f, hidden_act="mish"), "'mish' is not supported"),
        (lambda f: change_config(f, num_key_value_heads=3), "multiple of num_kv_heads"),
        (lambda f: change_config(f, vocab_size=10**11), "Too little memory: the weights"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(StartupError, match=message) as error:
        start_engine(folder)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "lower it to 512"),
        ({"max_model_len": 200, "num_gpu_blocks_override": 3}, "needs 4 blocks"),
        ({"num_gpu_blocks_override": 10**9}, "Too little memory: 1000000000 KV blocks"),
    ],
)
def test_impossible_options_get_one_line(original, options, message):
    with pytest.raises(StartupError, match=message):
        start_engine(original, **options)
