"""Checkpoints in the form in which they are published, which is not how transformers saves them."""

import copy
import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from driving import run, start_engine
from octavo import LLM
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest, Sampling
from octavo.models import read_family
from quantized_files import (
    FP8,
    hold_as_codes,
    in_fp8_blocks,
    publish,
    publish_scaled,
    published_copy,
)
from ranks_in_threads import check_alike, start_ranks
from tiny_drafters import load
from tiny_models import TINY_CONFIGS, logprobs_of, random_model, save_tiny_model, tiny_config
from tiny_pooling import SMALL

PROMPT = random.Random(0).choices(range(3, 512), k=70)
REQUESTS = [EngineRequest(0, PROMPT, 4, Sampling(temperature=0), logprobs=0, prompt_logprobs=0)]
FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# None of these files exists, so a start that ran them would fail.
AUTO_MAP = {"AutoConfig": "configuration_own.Config", "AutoModelForCausalLM": "modeling_own.Model"}
KIMI_YARN = {
    "type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64,
    "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
}  # fmt: skip
NEWER_FIELDS = (
    "rope_parameters",
    "layer_types",
    "mlp_layer_types",
    "indexer_types",
    "layers_block_type",
)

# The tiny model that each is made from, fields of its config.json, and a tensor of its MTP head.
PUBLISHED = {
    "qwen3_next": ("qwen3_next", {"full_attention_interval": 2}, "mtp.fc.weight"),
    "glm4_moe": ("glm4_moe", {"rope_theta": 1e6}, "model.layers.2.shared_head.head.weight"),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {"index_topk_freq": 4, "index_skip_topk_offset": 2, "indexer_rope_interleave": True},
        "model.layers.3.eh_proj.weight",
    ),
    "minimax_m2": (
        "minimax_m2",
        {"rotary_dim": 16, "num_mtp_modules": 3, "qk_norm_type": "per_layer"},
        "model.layers.4.input_layernorm.weight",
    ),
    "nemotron_h": (
        "nemotron_h",
        {"hybrid_override_pattern": "M*E-M", "time_step_limit": [0.0, float("inf")]},
        "mtp.layers.0.enorm.weight",
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 384, "intermediate_size": 8}, None),
    "k2_horizon": ("k2_horizon", {"rope_parameters": {"rope_theta": 1e6}}, None),
    "kimi_k2": ("deepseek_v3", {"rope_theta": 5e4, "rope_scaling": KIMI_YARN}, None),
}


def check_against(oracle, answers):
    [answer] = answers.values()
    tokens = torch.tensor(PROMPT + answer.tokens)[1:, None]
    expected = logprobs_of(oracle, PROMPT, answer.tokens).gather(1, tokens)[:, 0]
    ours = torch.tensor([each.logprob for each in answer.start.prompt_logprobs + answer.logprobs])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def edit_config(folder, fields, dropped=()):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps({key: config[key] for key in config.keys() - dropped} | fields))


def in_blocks(name, tensor):
    if not re.search(
        r"((?<!weights)_proj|_mqa|_qkvz|v_experts\.\d+|\.w[k123]|\.wq_b)\.weight$", name
    ):
        return {name: tensor}, tensor
    codes, scales, values = in_fp8_blocks(tensor)
    return {name: codes, f"{name}_scale_inv": scales}, values


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_fp8_blocks_with_older_fields_and_an_unused_head(model_type, tmp_path, monkeypatch):
    tiny_type, fields, spare = PUBLISHED[model_type]
    plain = save_tiny_model(tiny_type, tmp_path / "plain", hidden_size=160)
    edit_config(plain, fields, NEWER_FIELDS)
    published = shutil.copytree(plain, tmp_path / "published")
    own = {"model_type": model_type, "auto_map": AUTO_MAP, "quantization_config": FP8_BLOCKS}
    edit_config(published, own)
    publish(plain, published, in_blocks, **{spare: torch.ones(160)} if spare else {})
    hold_as_codes(monkeypatch)
    check_against(load(plain), run(start_ranks(published, 2), REQUESTS))


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "glm4_moe", "lfm2_moe", "minimax_m2", "nemotron_h"]
)
def test_experts_in_stacked_tensors(model_type, tmp_path):
    model = random_model(tiny_config(model_type)).eval()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(
        name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors")
    )
    check_against(model, run(start_engine(tmp_path), REQUESTS))


def test_minimax_s_norm_where_ranks_share_a_key_head(tmp_path):
    folder = save_tiny_model("minimax_m2", tmp_path, num_key_value_heads=1)
    check_alike(run(start_ranks(folder, 2), REQUESTS), run(start_engine(folder), REQUESTS))


def test_a_choice_of_rows_goes_down_several_layers_past_their_own_indexers(tmp_path):
    folder = save_tiny_model("glm_moe_dsa", tmp_path, indexer_types=["full"] * 3)
    edit_config(folder, {"index_topk_pattern": "FSS"}, ["indexer_types"])
    check_against(load(folder), run(start_engine(folder), REQUESTS))


def wrapped(model_type, text_type, tower):
    text = tiny_config(text_type).to_dict()
    fields = {"text_config": text, "vision_config": tower, "tie_word_embeddings": False}
    fields |= {"projection_hidden_size": tower["hidden_size"]}
    return random_model(
        AutoConfig.for_model(model_type, **fields), AutoModelForImageTextToText
    ).eval()


TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_kimi_k25_is_served_as_its_text_model(tmp_path):
    model = wrapped("kimi_k25", "deepseek_v3", TOWER)
    model.save_pretrained(tmp_path)
    check_against(model, run(start_engine(tmp_path), REQUESTS))

    text = model.config.text_config.to_dict() | {"model_type": "kimi_k2", "auto_map": AUTO_MAP}
    edit_config(tmp_path, {"text_config": text, "auto_map": AUTO_MAP})
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {
        name.replace("model.blocks.", "model.layers."): each for name, each in tensors.items()
    }
    assert {
        "language_model.model.layers.0.input_layernorm.weight",
        "mm_projector.proj.0.bias",
    } < tensors.keys()
    save_file(tensors, tmp_path / "model.safetensors")
    check_against(model, run(start_engine(tmp_path), REQUESTS))


def test_ministral3_in_its_wrapper_with_one_fp8_scale_a_tensor(tmp_path, monkeypatch):
    def in_fp8(name, tensor):
        if "language_model" not in name or not name.endswith("_proj.weight"):
            return {name: tensor}, tensor
        codes = (tensor / (scale := tensor.abs().max() / 448)).to(FP8)
        scales = {f"{name}_scale_inv": scale, name[:-6] + "activation_scale": torch.tensor(0.1)}
        return {name: codes} | scales, codes.float() * scale

    wrapped("mistral3", "ministral3", TOWER | {"model_type": "pixtral"}).save_pretrained(
        plain := tmp_path / "plain"
    )
    published = shutil.copytree(plain, tmp_path / "published")
    stated = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(published, {"quantization_config": stated})
    publish(plain, published, in_fp8)
    hold_as_codes(monkeypatch)
    oracle = AutoModelForImageTextToText.from_pretrained(plain).eval()
    check_against(oracle, run(start_engine(published), REQUESTS))


def test_llama_3_2_vision_s_text_in_fp8_on_four_ranks(tmp_path, monkeypatch):
    def in_fp8(name, tensor):
        if not name.startswith("language_model."):
            return {name: tensor}, tensor
        return publish_scaled(name, tensor, by_channel=True)

    text = {key: value for key, value in TINY_CONFIGS["llama"].items() if key != "head_dim"}
    text |= {"vocab_size": 512, "pad_token_id": None, "initializer_range": 0.1}
    text |= {"num_hidden_layers": 4, "cross_attention_layers": [0, 2]}
    tower = TOWER | {"num_global_layers": 1, "intermediate_layers_indices": [0], "image_size": 28}
    config = AutoConfig.for_model("mllama", text_config=copy.deepcopy(text), vision_config=tower)
    random_model(config, AutoModelForImageTextToText).save_pretrained(plain := tmp_path / "plain")
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    stated = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}
    published = published_copy(plain, stated, in_fp8)
    hold_as_codes(monkeypatch)
    oracle = AutoModelForImageTextToText.from_pretrained(plain).eval()
    check_against(oracle, run(start_ranks(published, 4), REQUESTS))


def test_llama_3_2_vision_has_the_defaults_of_transformers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mllama"}')
    ours = read_family(Checkpoint.open(str(tmp_path)))
    theirs = AutoConfig.from_pretrained(tmp_path).text_config.to_dict()
    assert ours.rope_parameters.rope_theta == theirs.pop("rope_parameters")["rope_theta"]
    shared = theirs.keys() & ours.__struct_fields__
    assert {name: getattr(ours, name) for name in shared} == {name: theirs[name] for name in shared}


# From the config.json of IFM/K2-Horizon-MoVA-36B-A4B.
MOVA_36B = {
    "model_type": "k2_horizon", "architectures": ["K2HorizonForCausalLM"], "vocab_size": 250624,
    "hidden_size": 2560, "intermediate_size": 6144, "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rope_head_dim": 128,
    "attention_bias": False, "attention_gate_func": "softplus", "query_key_norm": False,
    "layernorm_num_groups": 2, "mlp_only_layers": [0, 1, 2], "moe_gate_bias": True,
    "moe_intermediate_size": 768, "num_experts": 100, "num_experts_per_tok": 8,
    "num_shared_experts": 1, "mova_num_experts": 64, "mova_num_experts_per_tok": 4,
    "norm_topk_prob": True, "router_scaling_factor": 2.5, "router_score_func": "sigmoid",
    "rope_parameters": {"rope_theta": 1e7, "rope_type": "default"}, "sliding_window": None,
    "max_position_embeddings": 524288, "tie_word_embeddings": False,
}  # fmt: skip


def mova_36b(folder, **changes):
    (folder / "config.json").write_text(json.dumps(MOVA_36B | changes))
    return read_family(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_head_dim": 16, "mova_num_experts": 0, "attention_gate_func": None},
        {"layernorm_num_groups": 1, "attention_gate_func": "silu", "num_shared_experts": 2},
        {"router_score_func": "softmax", "moe_gate_bias": False, "norm_topk_prob": False}
        | {"mova_num_experts_per_tok": 1, "num_shared_experts": 0, "num_key_value_heads": 1},
    ],
)
def test_k2_horizon_s_other_settings(changes, tmp_path):
    folder = save_tiny_model("k2_horizon", tmp_path, **changes)
    check_against(load(folder), run(start_ranks(folder, 2), REQUESTS))


def test_k2_horizon_s_embedding_has_the_final_norm_by_group(tmp_path):
    folder = save_tiny_model("k2_horizon", tmp_path)
    llm = LLM(folder, runner="pooling", skip_tokenizer_init=True, **SMALL)
    [output] = llm.embed([{"prompt_token_ids": PROMPT}], use_tqdm=False)
    state = load(folder).model(torch.tensor([PROMPT]))[0, -1].detach()
    embedding = torch.tensor(output.outputs.embedding)
    torch.testing.assert_close(embedding, state / state.norm(), atol=1e-4, rtol=0)


def test_k2_horizon_has_its_published_number_of_weights(tmp_path):
    def count(layers):
        weights, _ = mova_36b(tmp_path, num_hidden_layers=layers).build_on_meta(torch.float32)
        return weights.num_bytes // 4

    dense = count(3)
    assert dense + 45 * (count(4) - dense) == 37_444_792_020


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_key_norm": True}, "query_key_norm"),
        ({"attention_bias": True}, "attention_bias"),
        ({"attention_gate_func": "tanh"}, "attention_gate_func"),
        ({"layernorm_num_groups": 3}, "layernorm_num_groups"),
        ({"rope_head_dim": 256}, "rope_head_dim"),
        ({"rope_head_dim": 64, "rope_parameters": {"rope_type": "yarn"}}, "cannot be scaled"),
        ({"mova_num_experts_per_tok": 65}, "top_k must be from 1 to 64"),
    ],
)
def test_k2_horizon_s_settings_that_are_refused(changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        mova_36b(tmp_path, **changes).build_on_meta(torch.float32)
