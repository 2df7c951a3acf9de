"""What the shared model test leaves out: published files, the cache's size, and the roundings."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from deepseek_rounding import round_as_the_engine
from driving import run, start_engine
from octavo.errors import StartupError
from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.block_tables import BlockTables
from octavo.kv_cache.layout import CacheLayout
from octavo.kv_cache.storage import CacheConfig, CacheRegistry
from octavo.loading.weights import Weights
from octavo.messages import EngineRequest, Sampling
from octavo.models import read_family
from octavo.request import Request
from quantized_files import FP8, publish, publish_v3, publish_v4
from tiny_models import save_tiny_model

PROMPT = random.Random(0).choices(range(3, 512), k=150)
FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return save_tiny_model("deepseek_v4", tmp_path_factory.mktemp("v4"))


def ask(engine, prompt, new_tokens=6, **fields):
    spec = EngineRequest(0, prompt, new_tokens, Sampling(temperature=0), logprobs=0, **fields)
    return run(engine, [spec])[0]


def errors(folder, prompt, answer):
    """How far the answer's logprobs, and any of the prompt, are from transformers'."""
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    tokens = torch.tensor(prompt + answer.tokens)
    with torch.no_grad():
        expected = oracle(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
    entries = (answer.start.prompt_logprobs or []) + answer.logprobs
    return (torch.tensor([entry.logprob for entry in entries]) - expected[-len(entries) :, 0]).abs()


@pytest.mark.parametrize("caches", [True, False])
def test_a_second_turn_does_not_recompute_the_first(v4, caches, monkeypatch):
    """Without the cache, chunks also end inside groups of every ratio."""
    engine = start_engine(v4, max_num_batched_tokens=37, enable_prefix_caching=caches)
    first_turn = PROMPT[:115] + ask(engine, PROMPT[:115], new_tokens=15).tokens
    model, computed = engine._executor.model, []
    forward = model.forward
    monkeypatch.setattr(
        model,
        "forward",
        lambda batch, hidden: computed.extend(batch.positions.tolist()) or forward(batch, hidden),
    )
    prompt = first_turn + PROMPT[115:]
    answer = ask(engine, prompt)
    assert computed == list(range(128 if caches else 0, len(prompt) + 5))
    assert errors(v4, prompt, answer).max() < 1e-3


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_files_as_published(model_type, tmp_path):
    """Older names in config.json, other tensor names, quantized weights and a spare layer."""
    plain, published, is_v4 = tmp_path / "plain", tmp_path / "published", model_type[-1] == "4"
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    changes = {
        "deepseek_v3": {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        "deepseek_v32": {"attention_bias": True, "n_shared_experts": 2},
        "deepseek_v4": {"compress_rates": rates},
    }
    save_tiny_model(model_type, plain, hidden_size=160, **changes[model_type])
    config = json.loads((plain / "config.json").read_text())
    for newer in ["rope_parameters", "layer_types", "mlp_layer_types", "compress_rates"]:
        config.pop(newer, None)
    config["rope_theta"] = 5000
    config["rope_scaling"] = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}
    if is_v4:
        del config["partial_rotary_factor"]
        config |= {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1}
    else:
        config["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": 0.7}
    (plain / "config.json").write_text(json.dumps(config))
    shutil.copytree(plain, published)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (published / "config.json").write_text(
        json.dumps(config | {"expert_dtype": "fp4"} if is_v4 else config)
    )

    spare = {"mtp.0.norm.weight" if is_v4 else "model.layers.2.enorm.weight": torch.ones(160)}
    publish(plain, published, publish_v4 if is_v4 else publish_v3, **spare)

    answer = ask(start_engine(published), PROMPT, prompt_logprobs=0)
    assert errors(plain, PROMPT, answer).max() < 1e-3


@pytest.mark.parametrize(
    ("model_type", "switch"),
    [
        ("deepseek_v4", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v4", {"indexer_dtype": "fp4"}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_a_switch_rounds_as_transformers_would(model_type, switch, tmp_path, monkeypatch):
    folder, prompt = save_tiny_model(model_type, tmp_path), PROMPT[:70]
    answer = ask(start_engine(folder, **switch), prompt, new_tokens=3, prompt_logprobs=0)
    unrounded = errors(folder, prompt, answer)
    round_as_the_engine(monkeypatch, AutoConfig.from_pretrained(folder), switch)
    # A value on the edge between two codes may fall either way, and then disturbs later tokens.
    assert errors(folder, prompt, answer).mean() < 0.1 * unrounded.mean()


def family_of(fields):
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_attention_heads": 64}
    sizes |= {"n_routed_experts": 16, "max_position_embeddings": 163840}
    return read_family(SimpleNamespace(name="it", read_json=lambda _: sizes | fields))


@pytest.mark.parametrize(
    ("fields", "kv_dtype", "formula"),
    [
        ({"model_type": "deepseek_v3", "num_hidden_layers": 4}, None, 4 * 576 * 2),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 4}, FP8, 4 * 576),
        ({"model_type": "deepseek_v32", "num_hidden_layers": 4}, None, 4 * (576 + 128) * 2),
        (FLASH, None, 21 * (1024 + 256) / 4 + 20 * 1024 / 128),
        (FLASH, FP8, 21 * (592 + 256) / 4 + 20 * 592 / 128),
    ],
)
def test_bytes_that_a_token_keeps(fields, kv_dtype, formula):
    nowhere, length, chunk = torch.device("meta"), 131072, 8192
    family = family_of(fields)
    size = max(64, family.block_size_multiple)
    registry = CacheRegistry(CacheConfig(torch.bfloat16, nowhere, size, length, 1, kv_dtype))
    family.build(Weights(torch.bfloat16, nowhere), registry)
    cache = registry.place()
    tables = BlockTables(CacheLayout(size, cache.windows, chunk), BlockPool(4000), False)
    request = Request(EngineRequest(0, [0] * length, 1), (0, 0), [0] * length, [], length)
    assert tables.attach(request, 0)
    while request.num_computed < length:
        assert tables.grow(request, request.num_computed + chunk)
        request.num_computed += chunk
    assert tables.grow(request, length + 1)
    measured = ((4000 - tables.pool.num_free) * cache.block_bytes + cache.state_bytes) / length
    assert formula <= measured < 1.1 * formula


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_defaults_are_those_of_transformers(model_type):
    theirs = AutoConfig.for_model(model_type, num_hidden_layers=6)
    sizes = ["model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"]
    fields = {name: getattr(theirs, name) for name in sizes}
    ours = read_family(SimpleNamespace(name="it", read_json=lambda _: fields))
    for name in set(ours.__struct_fields__) - {"rope_parameters"}:
        if (value := getattr(ours, name)) is not None:
            value = value[:6] if isinstance(value, list) else value
            assert value == getattr(theirs, name, value), name
    rope = theirs.rope_parameters.get("compress", theirs.rope_parameters)
    assert {name: getattr(ours.rope_parameters, name) for name in rope} == rope


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"compress_ratios": [0, 5]}, "layer_types"),
        ({"compress_ratios": [0, 4]}, "each layer needs"),
        ({"head_dim": 1024}, "head_dim"),
        ({"scoring_func": "cube"}, "scoring"),
        ({"o_groups": 7}, "o_groups"),
    ],
)
def test_a_bad_configuration_is_refused(changes, words):
    with pytest.raises(StartupError, match=words):
        family_of(FLASH | changes).build_on_meta(torch.bfloat16)


def test_a_table_that_names_missing_experts_is_refused(v4, tmp_path):
    shutil.copy(v4 / "config.json", tmp_path)
    tensors = load_file(v4 / "model.safetensors")
    tensors["model.layers.0.ffn.gate.tid2eid"][9, 1] = 8
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="experts that it lacks"):
        start_engine(tmp_path)
