"""Tiny random checkpoints of each family, written by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 512

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_STRETCHED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
TINY_CONFIGS = {
    "llama": {
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": _STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 24},
    "qwen2": {
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": _STRETCHED | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 1.0},
    },
    "gpt_neox": {
        "hidden_size": 128,
        "use_parallel_residual": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}


def save_tiny_model(model_type, folder, max_shard_size="5GB", **changes):
    config = AutoConfig.for_model(model_type, **_COMMON | TINY_CONFIGS[model_type] | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # constant biases and norms would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder
