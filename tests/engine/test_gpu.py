"""Every family in bfloat16 at its real head sizes, and the rules that keep a step fast."""

import random
import shutil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.messages import EngineRequest, Sampling, TokenRules
from octavo.running import arrangement
from tiny_models import logprobs_of, save_tiny_model

pytestmark = pytest.mark.gpu

VOCAB = 8000
NEW_TOKENS = 24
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
}
# fmt: on
# Lengths of prompts after a common prefix. Each reaches other kernels or graphs.
BATCHES = {
    "one row": (0, [300]),
    "few rows": (0, [1, 17, 700, 64, 65]),
    "more rows": (0, range(1, 25)),
    "many rows": (0, [*range(1, 50), *range(1, 41)]),
    "chunks past the graphs": (0, [4500, 3]),
    "shared prefix": (1100, range(1, 40, 2)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def model(case, tmp_path_factory):
    sizes, folder = MODEST | case.sizes, tmp_path_factory.mktemp("wide")
    sizes["initializer_range"] = sizes["hidden_size"] ** -0.5
    with torch.device("cuda"):
        save_tiny_model(case.model_type, folder, **sizes)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def engine(case, model):
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": 400}
    engine = start_engine(model, dtype="bfloat16", **limits, **dict(case.options))
    cache = engine._runner._inputs._cache
    for kept in (*cache.paged, *cache.states):
        for name in vars(kept).keys() & {"k_pool", "v_pool", "pool"}:
            getattr(kept, name).view(torch.uint8).fill_(255)  # NaN in every format
    return engine


def in_fp8(x, scale=1.0):
    return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(
        x.dtype
    )


@pytest.fixture(scope="module")
def oracles(case, model):
    """transformers in float32 and in bfloat16, rounding to FP8 whatever the engine is asked to."""
    capped = {"attn_implementation": "eager"} if case.model_type == "gemma2" else {}
    oracles = [
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **capped).cuda().eval()
        for dtype in (torch.float32, torch.bfloat16)
    ]
    options, attend = dict(case.options), F.scaled_dot_product_attention
    if "quantization" in options:
        for name, weight in (pair for oracle in oracles for pair in oracle.named_parameters()):
            if name.endswith("_proj.weight"):
                weight.data = in_fp8(weight.data, weight.data.float().abs().amax(1, True) / 448)
    with pytest.MonkeyPatch.context() as patch:
        if "kv_cache_dtype" in options:
            patch.setattr(
                F,
                "scaled_dot_product_attention",
                lambda q, k, v, *rest, **named: attend(q, in_fp8(k), in_fp8(v), *rest, **named),
            )
        yield oracles


def prompts(name):
    rng = random.Random(name)
    prefix_length, lengths = BATCHES[name]
    prefix = rng.choices(range(VOCAB), k=prefix_length)
    return [prefix + rng.choices(range(VOCAB), k=length) for length in lengths]


@pytest.mark.parametrize("name", BATCHES)
def test_as_close_to_float32_as_transformers_is(case, engine, oracles, name, monkeypatch):
    groups = []
    find_groups = arrangement.find_groups
    monkeypatch.setattr(
        arrangement, "find_groups", lambda *args: groups.append(find_groups(*args)) or groups[-1]
    )
    specs = [
        EngineRequest(i, prompt, NEW_TOKENS, Sampling(seed=i), logprobs=5)
        for i, prompt in enumerate(prompts(name))
    ]
    answers = run(engine, specs)
    if case.model_type in ("llama", "qwen3"):
        assert any(groups) == (name == "shared prefix")

    our_errors, their_errors = [], []
    for spec in specs:
        answer = answers[spec.id]
        top_ids = torch.tensor([entry.top_ids for entry in answer.logprobs], device="cuda")
        exact, rounded = (
            logprobs_of(oracle, spec.prompt, answer.tokens)[-NEW_TOKENS:].gather(1, top_ids).cpu()
            for oracle in oracles
        )
        our_errors.append(torch.tensor([entry.top_logprobs for entry in answer.logprobs]) - exact)
        their_errors.append(rounded - exact)
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(their_errors).abs()
    print(
        f"mean {ours.mean():.4f} / {theirs.mean():.4f}, max {ours.max():.3f} / {theirs.max():.3f}"
    )
    if case.routes:
        # Any rounding sends a few tokens to other experts, and luck decides whose they are.
        assert ours.median() < 1.25 * theirs.median()
        large = 2 * theirs.quantile(0.9)
        assert (ours > large).float().mean() < 0.1 and ours.isfinite().all()
    else:
        assert ours.mean() < 1.25 * theirs.mean()
        assert ours.max() < 2 * theirs.max()


def test_nothing_compiles_or_waits_once_ready(engine, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda *, repr, **_: compiled.append(repr)
    )
    sampling = Sampling(top_k=9, top_p=0.9, min_p=0.01, presence_penalty=0.5, logit_bias={7: 2.0})
    options = [{}, {"logprobs": 0, "sampling": sampling}, {"prompt_logprobs": 3}]
    options.append({"rules": TokenRules(min_tokens=4), "stop_token_ids": frozenset([5])})
    torch.cuda.set_sync_debug_mode("error")
    try:
        for name in BATCHES:
            specs = [
                EngineRequest(i, prompt, 5 + i, cache_salt="anew", **options[i % 4])
                for i, prompt in enumerate(prompts(name))
            ]
            assert all(answer.finish_reason != "error" for answer in run(engine, specs).values())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
