"""Tiny random checkpoints of each family, written by transformers."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import k2_horizon_reference

k2_horizon_reference.register()

VOCAB_SIZE = 512

# fmt: off
_COMMON = {
    "vocab_size": VOCAB_SIZE, "initializer_range": 0.1,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None,
}
_SIZES = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 512,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 32}
_STRETCHED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_YARN = _STRETCHED | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 1.0}
_DEEPSEEK_V3 = _SIZES | {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 48,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16,
    "moe_intermediate_size": 32, "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 4,
    "topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# With few indexer heads, many scores tie at zero and transformers disagrees with itself.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 32}
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = _GROUPED | _ALTERNATING | {"global_head_dim": 64, "final_logit_softcapping": 3.0}
_LFM2 = _GROUPED | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_GLM_EXPERTS = {
    "moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "first_k_dense_replace": 1, "routed_scaling_factor": 1.8,
}
_GLM_LATENT = _SIZES | _GLM_EXPERTS | {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 48,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32,
}
_QWEN_3_5 = _GROUPED | {
    "num_hidden_layers": 4, "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    },
}

TINY_CONFIGS = {
    "llama": _GROUPED | {
        "rope_parameters": _STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": _GROUPED | {"num_key_value_heads": 1, "sliding_window": 24},
    "qwen2": _SIZES | {
        "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2,
        "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": _GROUPED | {"rope_parameters": _YARN},
    "gpt_neox": _SIZES | {"hidden_size": 128},
    "gpt2": {
        "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 6},
    "phi3": _SIZES | {
        "hidden_size": 128, "num_key_value_heads": 2, "sliding_window": 48,
        "original_max_position_embeddings": 68,  # some of the shared test's answers cross it
        "rope_parameters": {
            "rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75,
            "short_factor": [1 + pair / 8 for pair in range(12)],
            "long_factor": [1.0 + pair for pair in range(12)],
        },
    },
    "glm4": _GROUPED,
    "gemma2": _GROUPED | _ALTERNATING | {
        "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0,
    },
    "gemma3_text": _GROUPED | _ALTERNATING | {
        "query_pre_attn_scalar": 16,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 100000.0, "factor": 8.0},
        },
    },
    "gemma4_text": _GEMMA_4 | {
        "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "layer_types": ["sliding_attention", *_ALTERNATING["layer_types"] * 2],
        "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 16,
    },
    "gemma4_unified_text": _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "mixtral": _GROUPED | {"num_local_experts": 4, "sliding_window": 24},
    "qwen3_moe": _GROUPED | {
        "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2,
        "norm_topk_prob": True, "mlp_only_layers": [0],
    },
    "gpt_oss": _GROUPED | _ALTERNATING | {
        "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2,
        "initializer_range": 0.3,  # enough to reach the experts' clamp
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3 | _INDEXER | {"index_topk": 24},
    "deepseek_v4": _INDEXER | {
        "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4,
        "max_position_embeddings": 512, "num_key_value_heads": 1, "head_dim": 128,
        "partial_rotary_factor": 0.125, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32,
        "sliding_window": 24, "index_topk": 8, "hc_mult": 4,
        "layer_types": [
            "sliding_attention", "compressed_sparse_attention",
            "heavily_compressed_attention", "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"], "moe_intermediate_size": 32,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.0,
        "rope_theta": 10000.0, "compress_rope_theta": 160000.0,
        "rope_parameters": {key: _YARN[key] for key in _YARN if key != "rope_theta"},
    },
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5 | {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "linear_value_head_dim": 24, "linear_num_value_heads": 6, "attention_bias": True,
        "num_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48,
    },
    "qwen3_next": _GROUPED | {
        "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [1],
        "linear_key_head_dim": 16, "linear_value_head_dim": 32,
        "linear_num_key_heads": 4, "linear_num_value_heads": 8,
        "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": False,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    },
    "glm4_moe": _GROUPED | _GLM_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _GLM_LATENT,
    "glm_moe_dsa": _GLM_LATENT | _INDEXER | {
        "num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"], "index_topk": 24,
        "first_k_dense_replace": 2,
    },
    "k2_horizon": _GROUPED | {
        "layernorm_num_groups": 2, "attention_gate_func": "softplus", "mlp_only_layers": [0],
        "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "num_shared_experts": 1, "mova_num_experts": 6, "mova_num_experts_per_tok": 2,
        "moe_gate_bias": True, "norm_topk_prob": True, "router_score_func": "sigmoid",
        "router_scaling_factor": 2.5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    },
    "lfm2": _LFM2 | {
        "intermediate_size": 384, "block_multiple_of": 64, "block_ffn_dim_multiplier": 0.9,
    },
    "lfm2_moe": _LFM2 | {
        "num_dense_layers": 1, "moe_intermediate_size": 32, "num_experts": 8,
        "num_experts_per_tok": 2, "routed_scaling_factor": 1.5,
    },
    "minimax_m2": _GROUPED | {
        "intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 2, "rotary_dim": 16,
    },
    "ministral3": _GROUPED | {
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
        | {"original_max_position_embeddings": 32, "factor": 16.0, "llama_4_scaling_beta": 0.3},
    },
    "nemotron_h": {key: _GROUPED[key] for key in _GROUPED if key != "num_hidden_layers"} | {
        "hybrid_override_pattern": "M*E-M", "mamba_num_heads": 8, "mamba_head_dim": 16,
        "n_groups": 4, "ssm_state_size": 24, "chunk_size": 32, "time_step_max": 1.0,
        "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48,
        "routed_scaling_factor": 2.5,
    },
}
# fmt: on


def tiny_config(model_type, **changes):
    fields = copy.deepcopy(_COMMON | TINY_CONFIGS[model_type] | changes)  # transformers edits them
    return AutoConfig.for_model(model_type, **fields)


def random_model(config, auto_class=AutoModelForCausalLM):
    """A fresh model's constant biases, norms, sinks and routing tables would hide mistakes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        for name, tensor in model.state_dict().items():
            if name.endswith("sinks"):
                tensor.normal_(1, 1)
            elif name.endswith("A_log"):  # as it starts, a state forgets within a token or two
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
            elif name.endswith("tid2eid"):
                order = torch.rand(len(tensor), config.n_routed_experts).argsort()
                tensor.copy_(order[:, : tensor.size(1)])
            elif tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor += 0.1 * torch.randn_like(tensor)
            if name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):
                tensor *= len(tensor) ** -0.5  # its attention has no scale but what it learns here
    return model


def save_tiny_model(model_type, folder, max_shard_size="5GB", **changes):
    model = random_model(tiny_config(model_type, **changes))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


@torch.no_grad()
def logprobs_of(model, prompt, answer):
    """What transformers predicts after each token but the last, as if it had written the answer."""
    tokens = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits = model(tokens, use_cache=False).logits[0]
    # Until a sequence outgrows this length, LongRoPE rotates it by other angles.
    turn = getattr(model.config, "original_max_position_embeddings", 0)
    if len(prompt) <= turn < len(logits):
        logits[:turn] = model(tokens[:, :turn], use_cache=False).logits[0]
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1).float()
