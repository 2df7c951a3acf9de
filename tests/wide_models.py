"""A few random layers of each family at its real head sizes, for a GPU."""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from tiny_models import save_tiny_model

VOCAB = 8000
# Families share these widths where they can, and with them most of their compiled kernels.
MODEST = {"hidden_size": 1024, "vocab_size": VOCAB, "max_position_embeddings": 8192}


class Case(NamedTuple):
    model_type: str
    sizes: dict
    options: tuple = ()
    routes: bool = False


def heads(num_heads, num_kv_heads, head_dim, **others):
    sizes = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    return sizes | {"head_dim": head_dim, "intermediate_size": 3072} | others


# fmt: off
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 32 for pair in range(48)],
    "long_factor": [1.0 + pair for pair in range(48)],
}
_GEMMA_4 = {"global_head_dim": 512, "sliding_window": 512, "final_logit_softcapping": 30.0}
_QWEN_3_5 = heads(
    8, 2, 256, linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128, attention_bias=False,
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
)
_NEMOTRON = heads(
    16, 1, 128, mamba_num_heads=32, mamba_head_dim=64, n_groups=4, ssm_state_size=128,
    n_routed_experts=32, num_experts_per_tok=6, moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
)
CASES = {
    "llama": Case("llama", heads(32, 8, 128, hidden_size=4096, intermediate_size=14336)),
    "qwen3": Case("qwen3", heads(16, 8, 128)),
    "fp8_cache": Case("qwen3", heads(16, 8, 128), (("kv_cache_dtype", "fp8"),)),
    "fp8_weights": Case("qwen3", heads(16, 8, 128), (("quantization", "fp8"),)),
    "gpt2": Case("gpt2", {"n_embd": 1024, "n_head": 16, "n_positions": 8192, "vocab_size": 8017}),
    "bloom": Case("bloom", {"n_head": 8}),
    "phi3": Case("phi3", {
        "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 8,
        "num_key_value_heads": 8, "sliding_window": 2047,
        "original_max_position_embeddings": 310, "rope_parameters": _LONGROPE,
    }),
    "glm4": Case("glm4", heads(16, 1, 128)),
    "gemma2": Case("gemma2", heads(
        8, 4, 256, sliding_window=1024, query_pre_attn_scalar=256, final_logit_softcapping=30.0
    )),
    "gemma3": Case("gemma3_text", heads(8, 4, 256, sliding_window=1024, query_pre_attn_scalar=256)),
    "gemma4_small": Case("gemma4_text", _GEMMA_4 | heads(
        8, 2, 256, vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=256,
        use_double_wide_mlp=False,
    )),
    "gemma4_experts": Case("gemma4_text", _GEMMA_4 | heads(
        8, 4, 256, attention_k_eq_v=True, num_global_key_value_heads=1, num_kv_shared_layers=0,
        num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0,
        enable_moe_block=True, num_experts=16, top_k_experts=4, moe_intermediate_size=704,
    ), routes=True),
    "mixtral": Case("mixtral", heads(
        16, 4, 128, intermediate_size=768, num_local_experts=8, sliding_window=None
    ), routes=True),
    "qwen3_moe": Case("qwen3_moe", heads(
        16, 2, 128, moe_intermediate_size=768, num_experts=32, num_experts_per_tok=8
    ), routes=True),
    "gpt_oss": Case("gpt_oss", heads(
        8, 1, 64, intermediate_size=960, num_local_experts=16, num_experts_per_tok=4,
        sliding_window=128,
    ), routes=True),
    "qwen3_5_dense": Case("qwen3_5_text", _QWEN_3_5),
    "qwen3_5_moe": Case("qwen3_5_moe_text", _QWEN_3_5 | {
        "num_experts": 32, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }, routes=True),
    "qwen3_next": Case("qwen3_next", _QWEN_3_5 | {
        "num_attention_heads": 16, "num_experts": 32, "num_experts_per_tok": 10,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }, routes=True),
    "glm4_moe": Case("glm4_moe", heads(
        24, 2, 128, moe_intermediate_size=1408, n_routed_experts=32, num_experts_per_tok=8
    ), routes=True),
    "k2_horizon_dense": Case("k2_horizon", heads(
        32, 8, 128, hidden_size=2560, num_experts=0, mova_num_experts=0, attention_gate_func=None
    )),
    "k2_horizon_mova": Case("k2_horizon", heads(
        32, 8, 128, hidden_size=2560, mlp_only_layers=[], moe_intermediate_size=768,
        num_experts=20, num_experts_per_tok=8, mova_num_experts=16, mova_num_experts_per_tok=4,
    ), routes=True),
    "lfm2_dense": Case("lfm2", heads(16, 8, 64, block_multiple_of=256)),
    "lfm2_moe": Case("lfm2_moe", heads(
        32, 8, 64, moe_intermediate_size=1792, num_experts=32, num_experts_per_tok=4
    ), routes=True),
    "minimax_m2": Case("minimax_m2", heads(
        12, 2, 128, rotary_dim=64, intermediate_size=1536, num_local_experts=32,
        num_experts_per_tok=8, partial_rotary_factor=0.5,  # transformers 5.17 ignores rotary_dim
    ), routes=True),
    "ministral3": Case("ministral3", heads(16, 4, 128, rope_parameters={
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 512, "llama_4_scaling_beta": 0.1,
    })),
    "nemotron_h_dense": Case("nemotron_h", _NEMOTRON | {
        "hybrid_override_pattern": "M-M*", "mamba_head_dim": 80,
    }),
    "nemotron_h_moe": Case("nemotron_h", _NEMOTRON, routes=True),
    "nemotron_h_latent": Case("nemotron_h", _NEMOTRON | {"moe_latent_size": 512}, routes=True),
}
# fmt: on


def save_wide_model(case, folder):
    sizes = MODEST | case.sizes
    sizes["initializer_range"] = sizes["hidden_size"] ** -0.5
    with torch.device("cuda"):
        return save_tiny_model(case.model_type, folder, **sizes)


def load_oracle(folder, dtype, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).cuda().eval()
    for name, module in model.named_modules():
        if name.endswith("norm"):  # DeepSeek-V4's stay in float32, which its projections refuse
            module.to(dtype)
    return model
