"""A config.json reads as transformers reads it, or is refused by the name of the field."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.models import FAMILIES, read_family
from tiny_vision import ONLY_WITH_TOWER

SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "hidden_size": 1024,
    "intermediate_size": 8,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {"type": "yarn", "short_factor": [1.5] * 16, "long_factor": [3.0] * 16}  # its old name
ALTERNATING = [*["full_attention", "sliding_attention"] * 3, "full_attention"]
# These have tests of their own, since their layers are of other kinds.
USUAL = [
    name
    for name in FAMILIES
    if not name.startswith(("deepseek", "k2", "kimi", "mllama", "qwen3_5", "lfm2_moe"))
]
USUAL = [name for name in USUAL if name.removesuffix("_text") not in ONLY_WITH_TOWER]
ONE_ROPE = [
    name for name in USUAL if not name.startswith(("gemma3", "gemma4", "gpt2", "bloom", "nemotron"))
]

FILES = [
    *((name, SIZES) for name in USUAL),
    *((name, SIZES | {"torch_dtype": "bfloat16", "rope_scaling": None}) for name in ONE_ROPE),
    *((name, SIZES | {"rope_scaling": YARN}) for name in ONE_ROPE if name != "phi3"),
    *((name, SIZES | {"rope_theta": 500000, "rotary_emb_base": 500000}) for name in ONE_ROPE),
    ("mistral", SIZES | {"layer_types": ALTERNATING, "head_dim": 32}),
    ("qwen2", SIZES | {"use_sliding_window": True, "max_window_layers": 3, "attention_bias": True}),
    ("qwen3", SIZES | {"use_sliding_window": True, "layer_types": ALTERNATING}),
    ("qwen3_moe", SIZES | {"use_sliding_window": True, "num_experts": 9, "decoder_sparse_step": 3}),
    ("qwen3_next", SIZES | {"full_attention_interval": 3, "decoder_sparse_step": 2}),
    ("glm_moe_dsa", SIZES | {"index_topk_freq": 3, "index_skip_topk_offset": 3}),
    ("glm_moe_dsa", SIZES | {"index_topk_pattern": "FSSFFSF", "num_experts": 9}),
    ("nemotron_h", SIZES | {"hybrid_override_pattern": "M-M*EME", "mamba_n_groups": 4}),
    ("nemotron_h", SIZES | {"layers_block_type": ["mamba", "attention"], "moe_latent_size": 8}),
    ("lfm2", SIZES | {"block_ff_dim": 6656, "full_attn_idxs": [2, 5], "tie_embedding": False}),
    ("lfm2_moe", SIZES | {"layer_types": [*["conv", "full_attention"] * 3, "conv"]}),
    ("minimax_m2", SIZES | {"rotary_dim": 64}),
    ("gpt_neox", SIZES | {"rotary_pct": 0.5}),
    ("gpt2", {"vocab_size": 64, "n_embd": 64, "n_head": 2, "n_layer": 1, "n_inner": 24}),
    ("bloom", {"vocab_size": 64, "n_embed": 64, "num_attention_heads": 2, "n_layer": 1}),
    ("phi3", SIZES | {"max_position_embeddings": 8192, "rope_scaling": LONGROPE}),
    ("gemma2", SIZES | {"hidden_act": "gelu", "sliding_window": 100}),
    ("gemma3_text", SIZES | {"sliding_window_pattern": 3, "rope_local_base_freq": 50}),
    ("gemma3", {"torch_dtype": "bfloat16", "text_config": {
        "model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 7,
        "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    }}),
    ("gemma4", {"text_config": SIZES | {
        "global_head_dim": 128, "num_global_key_value_heads": 2, "attention_k_eq_v": True,
        "num_experts": None, "hidden_size_per_layer_input": 0,
    }}),
    ("gemma4_unified", {"text_config": SIZES | {"num_global_key_value_heads": 2}}),
]  # fmt: skip


def write(folder, model_type, fields):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    return Checkpoint.open(str(folder))


def assert_same_rope(ours, theirs):
    for name in theirs.keys() - {"type", "max_position_embeddings"}:
        assert getattr(ours, name) == theirs[name], name


@pytest.mark.parametrize(("model_type", "fields"), FILES)
def test_defaults_and_older_names_agree_with_transformers(model_type, fields, tmp_path):
    ours = read_family(write(tmp_path, model_type, fields))
    whole = AutoConfig.from_pretrained(tmp_path)
    theirs = whole.get_text_config()
    assert ours.dtype == (whole.dtype and str(whole.dtype).removeprefix("torch."))
    derived = {"model_type", "dtype", "rope_parameters", "head_dim", "num_key_value_heads"}
    derived |= {
        "layer_types",
        "sliding_window",
        "mlp_only_layers",
        "mlp_layer_types",
        "indexer_types",
        "full_attn_idxs",
    }
    derived |= ours.other_names.keys() | ({"hidden_act"} if "gemma" in model_type else set())
    derived |= {"attention_bias"} if model_type == "qwen2" else set()
    for name in set(ours.__struct_fields__) - derived:
        if hasattr(theirs, name):
            assert getattr(ours, name) == getattr(theirs, name), name

    rope = getattr(theirs, "rope_parameters", None) or {}
    assert_same_rope(ours.rope_parameters, rope.get("full_attention", rope))
    if "sliding_attention" in rope:
        assert_same_rope(ours.local_rope, rope["sliding_attention"])

    kinds = getattr(theirs, "layer_types", None) or ["sliding"] * ours.num_hidden_layers
    window = getattr(theirs, "sliding_window", None) or 0
    if hasattr(ours, "window"):
        expected = [window * kind.startswith("sliding") for kind in kinds]
        assert [ours.window(layer) for layer in range(len(kinds))] == expected

    if hasattr(ours, "attends"):
        assert [*map(ours.attends, range(7))] == [x == "full_attention" for x in kinds]

    if hasattr(ours, "has_indexer"):
        assert [*map(ours.has_indexer, range(7))] == [x == "full" for x in theirs.indexer_types]

    if not fields.keys() & {"rope_scaling", "rope_theta"}:  # which change no weight's size
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(theirs, dtype=torch.float32)
        tensors = {id(each): each for each in model.state_dict(keep_vars=True).values()}
        assert ours.build_on_meta(torch.float32)[0].num_bytes == sum(
            t.nbytes for t in tensors.values()
        )


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("llama", {"is_causal": False}, "sets is_causal to false"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "sets per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "no partial_rotary_factor"),
        ("llama", {"rope_scaling": [1]}, "is invalid"),
        ("llama", {"head_dim": 7}, "RoPE is invalid .*even"),
        ("gpt2", {"add_cross_attention": True}, "sets add_cross_attention"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "sets apply_residual"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "RoPE is invalid .*16 numbers"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 7}, "chunked_attention.*layer_types"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types is shorter"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "by layer type"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "sets use_bidirectional"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no keys to share"),
        ("gemma4_text", {"num_kv_shared_layers": 99}, "no keys to share"),
        ("gemma4_text", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma4_text", {"vocab_size_per_layer_input": 8}, "less than vocab_size"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("gpt_neox", {"head_dim": 16}, "head_dim must be"),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "truncate cannot"),
        ("gemma3_text", {"rope_scaling": {"type": "longrope"}}, "longrope is not supported"),
        ("deepseek_v32", {"rope_scaling": {"type": "longrope"}}, "longrope is not supported"),
        ("deepseek_v32", {"rope_interleave": False}, "sets rope_interleave"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "sets swiglu_alpha"),
        ("mixtral", {"num_experts_per_tok": 9}, "cannot be routed"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "a mistral4 model"),
        ("ministral3", {"rope_scaling": {"type": "longrope"}}, "longrope is not supported"),
        ("glm4_moe", {"scoring_func": "softmax"}, "sets scoring_func"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "no partial_rotary_factor"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "sets indexer_rope_interleave"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFFFFFF"}, "first layer no indexer"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types is shorter"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "sets qk_norm_type"),
        ("lfm2", {"conv_bias": True}, "sets conv_bias"),
        ("nemotron_h", {"time_step_limit": [0.01, 1]}, "sets time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "sets mlp_hidden_act"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "'X'.*layers_block_type"),
        ("nemotron_h", {"ssm_state_size": 512}, "Mamba layers are not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model_type, fields, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        read_family(write(tmp_path, model_type, SIZES | fields)).build_on_meta(torch.float32)


@pytest.mark.parametrize(
    ("model_type", "scaling", "limit"),
    [
        ("llama", {"type": "linear", "factor": 4.0}, 4000),
        ("llama", YARN, 2048),
        ("llama", YARN | {"type": "llama3"}, 1000),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 1000),
    ],
)
def test_scaled_rope_lengthens_the_context_as_in_vllm(model_type, scaling, limit, tmp_path):
    fields = SIZES | {"max_position_embeddings": 1000, "rope_scaling": scaling}
    assert read_family(write(tmp_path, model_type, fields)).context_limit(None) == limit


def test_a_family_that_overflows_float16_never_gets_it(tmp_path):
    family = read_family(write(tmp_path, "gemma2", SIZES | {"dtype": "float16"}))
    assert family.dtype == "bfloat16"
    with pytest.raises(StartupError, match="overflows in float16"):
        family.build_on_meta(torch.float16)


def test_end_tokens_come_from_the_outermost_file_that_has_them(tmp_path):
    inner = {"text_config": {"eos_token_id": 1}}
    assert write(tmp_path, "gemma3", inner).end_token_ids() == {1}
    checkpoint = write(tmp_path, "gemma3", inner | {"eos_token_id": [1, 106]})
    assert checkpoint.end_token_ids() == {1, 106}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 50]}')
    assert checkpoint.end_token_ids() == {1, 50}
