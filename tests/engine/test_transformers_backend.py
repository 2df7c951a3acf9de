"""Models that run through transformers. `tests/transformers_survey.py` tries every type."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.olmo2 import modeling_olmo2

from driving import nothing_compiled_or_awaited, run, start_engine
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest, Sampling
from octavo.models.choice import choose_family, is_native
from octavo.models.transformers_backend.capture import first_unsafe_op, obstacle_to_capture
from octavo.options import EngineOptions
from octavo.runner.graphs import Padding, graph_shapes
from octavo.startup.warmup import WarmUp
from tiny_transformers import TOLERANCE, save_tiny, worst_error


def start(folder, **options):
    usual = {"model_impl": "transformers", "device": "cpu", "block_size": 16}
    return start_engine(folder, **usual | options)


def chosen(folder, **options):
    options = EngineOptions(model=str(folder), **options)
    return choose_family(Checkpoint.of(options), options)


def greedy(engine):
    spec = EngineRequest(0, list(range(5, 40)), 8, Sampling(temperature=0))
    return run(engine, [spec])[0].tokens


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    return folder, save_tiny("olmo2", folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "windows", "is_captured"),
    [
        ("granite", {"attention_multiplier": 0.4, "logits_scaling": 3.0}, (0,), True),
        ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}, (0, 24), True),
        ("gpt_oss", {}, (0, 24), False),  # sinks
        ("qwen2_moe", {}, (0,), False),  # Its experts are fused as they load.
        ("minicpm3", {}, (0,), True),  # Its values are narrower than its keys.
        ("opt", {"word_embed_proj_dim": 32}, (0,), True),  # learned positions, and a narrow head
    ],
)
def test_it_matches_the_plain_model(model_type, changes, windows, is_captured, tmp_path):
    plain = save_tiny(model_type, tmp_path, **changes)
    engine = start(tmp_path, max_num_batched_tokens=48)
    assert worst_error(engine, plain) < TOLERANCE
    assert engine._executor.cache.windows == windows
    assert (obstacle_to_capture(engine._executor.model.halves) is None) == is_captured


def test_the_padding_of_a_graph_changes_nothing(olmo):
    engine = start(olmo[0])
    engine._executor._padding = Padding([graph_shapes(8, 256, 256)], 256)
    assert worst_error(engine, olmo[1]) < TOLERANCE


def test_it_starts_in_bfloat16_and_with_the_smallest_limits(olmo):
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "max_model_len": 48}
    assert greedy(start(olmo[0], **limits)) == greedy(start(olmo[0]))
    assert len(greedy(start(olmo[0], dtype="bfloat16"))) == 8


def test_dummy_weights_follow_the_seed(olmo):
    first, again, other = (greedy(start(olmo[0], load_format="dummy", seed=n)) for n in (1, 1, 2))
    assert first == again != other


def test_the_choice_of_model_code(olmo, tmp_path):
    save_tiny("llama", tmp_path)
    assert is_native(chosen(tmp_path)) and is_native(chosen(tmp_path, model_impl="vllm"))
    assert not is_native(chosen(tmp_path, model_impl="transformers"))
    assert not is_native(chosen(olmo[0]))
    with pytest.raises(StartupError, match="Olmo2ForCausalLM model, which Octavo does not"):
        chosen(olmo[0], model_impl="vllm")
    with pytest.raises(StartupError, match="only generates text"):
        start(tmp_path, runner="pooling")
    script = (
        "import sys; from octavo.launch import launch_engine, EngineOptions;"
        "launch_engine(EngineOptions(model=sys.argv[1], device='cpu', num_gpu_blocks_override=4));"
        "assert not [name for name in sys.modules if 'transformers' in name]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_the_weights_count_in_the_memory_plan(olmo):
    counted = chosen(olmo[0]).weights_on_meta(torch.float32).num_bytes
    assert 0 <= counted - 4 * olmo[1].num_parameters() < 1024  # RoPE has buffers.
    with pytest.raises(StartupError, match="Too little memory: the weights"):
        start(olmo[0], hf_overrides={"vocab_size": 10**11})


def test_the_warm_up_for_compiling_runs_no_model_code(olmo):
    runner = start(olmo[0])._executor
    for part in runner.model.halves.module.modules():
        part.register_forward_pre_hook(lambda *_: pytest.fail("model code ran"))
    pools = [pages.k_pool.fill_(torch.nan) for pages in runner.cache.paged]
    with runner.model.only_kernels():
        WarmUp(runner, None).call_each_kernel()
    assert all(pool[0].isfinite().all() for pool in pools)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: bool(x.sum() > 0),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x * torch.tensor([2.0]),
    ],
)
def test_the_trace_finds_what_a_graph_cannot_hold(work):
    x = torch.ones(3)
    assert first_unsafe_op(lambda: work(x), x.device)
    assert first_unsafe_op(lambda: (x * 2).softmax(0), x.device) is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"quantization": "fp8"}, "quantized weights"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "hqq"}}}, "quantized weights"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"enable_lora": True}, "LoRA adapters"),
        ({"speculative_config": {"method": "ngram"}}, "speculative decoding"),
        ({"deterministic": True}, "--deterministic"),
        ({"hf_overrides": {"model_type": "new"}}, "does not know the type new"),
        ({"hf_overrides": {"architectures": ["OwnForCausalLM"]}}, "own code is never run"),
        ({"hf_overrides": {"model_type": "mamba"}}, "mix.* tokens by other means"),
        ({"hf_overrides": {"model_type": "bart"}}, "has an encoder"),
    ],
)
def test_refusals_before_any_weights_are_read(olmo, options, reason):
    with pytest.raises(StartupError, match=reason):
        chosen(olmo[0], **options)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("doge", {}, "a mask of its own"),
        ("olmo2", {"is_causal": False}, "lets a token see later ones"),
        ("llama4_text", {}, "attn_temperature_tuning"),
        (
            "llama4_text",  # The chunk is longer than any sequence that the start computes.
            {"attn_temperature_tuning": False, "attention_chunk_size": 200},
            "neither causal nor a sliding window",
        ),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "loops read each other's keys"),
        ("deepseek_v32", {}, "picks tokens for sparse attention"),
        ("falcon", {"alibi": True}, "a mask of its own|position_bias"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 2}, "by other means"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "by other means"),
        ("marian", {}, "ignores their positions"),
        ("xlm-roberta-xl", {}, "numbers the positions"),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(model_type, changes, reason, tmp_path):
    save_tiny(model_type, tmp_path, **changes)
    with pytest.raises(StartupError, match=reason):
        start(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slight_leak_between_tokens_is_found(olmo, dtype, monkeypatch):
    forward = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda mlp, x: forward(mlp, x + 0.02 * x.roll(1, 1))
    )
    with pytest.raises(StartupError, match="mixes tokens by other means"):
        start(olmo[0], dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_that_differs_from_what_the_layer_states_is_found(olmo, dtype, monkeypatch):
    eager = modeling_olmo2.eager_attention_forward
    monkeypatch.setattr(
        modeling_olmo2,
        "eager_attention_forward",
        lambda layer, query, *rest, **named: eager(layer, 2 * query, *rest, **named),
    )
    with pytest.raises(StartupError, match="differ from the plain model's"):
        start(olmo[0], dtype=dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(3), "another shape for model.norm.weight"),
        ("model.norm.bias", torch.ones(64), "unexpected tensor model.norm.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(name, tensor, reason, tmp_path):
    save_tiny("olmo2", tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors") | {name: tensor}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, path)
    with pytest.raises(StartupError, match=reason):
        start(tmp_path)


def test_a_checkpoints_own_code_is_not_run(olmo, tmp_path):
    save_tiny("olmo2", tmp_path)
    marker = tmp_path / "ran"
    (tmp_path / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (tmp_path / name).write_text(f"open({str(marker)!r}, 'w')")
    fields = json.loads((tmp_path / "config.json").read_text())
    fields["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert greedy(start(tmp_path, model_impl="auto")) == greedy(start(olmo[0]))
    assert not marker.exists()


def test_a_model_with_a_vision_tower_serves_text_alone(tmp_path):
    plain = save_tiny("gemma3", tmp_path)
    engine = start(tmp_path)
    assert engine.info.max_image_tokens == 0
    assert worst_error(engine, plain) < TOLERANCE


def test_the_warm_up_of_a_gpu_stays_inside_its_small_pool(olmo):
    runner = start(olmo[0])._executor
    runner.cache.allocate(2, 2)
    WarmUp(runner, None).call_each_kernel()
    assert runner.tables.blocks.max() < 2


def test_longrope_ends_the_context_at_its_trained_length(olmo):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    assert chosen(olmo[0], hf_overrides={"rope_parameters": rope}).context_limit(None) == 64


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "is_captured"), [("olmo3", True), ("olmoe", False)])
def test_on_a_gpu(model_type, is_captured, tmp_path):
    # Each token takes all experts, or rounding would send a few to other ones.
    every_expert = {"num_experts": 4, "num_experts_per_tok": 4} if "moe" in model_type else {}
    save_tiny(model_type, tmp_path, **every_expert)
    engine = start(tmp_path, device="cuda", dtype="float16")
    assert bool(engine._executor.graphs._graphs) == is_captured
    if is_captured:
        with nothing_compiled_or_awaited():
            assert len(greedy(engine)) == 8
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert worst_error(engine, plain) < 0.05
