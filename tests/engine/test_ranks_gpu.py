"""As much of tensor parallelism as one GPU can show. Each test compiles its own: run with -n 6."""

import random
import shutil
import threading

import pytest
import torch
from msgspec.structs import replace

from driving import SMALL, run, start_engine
from octavo.distributed import group
from octavo.distributed.rendezvous import Rendezvous
from octavo.distributed.shard import Shard
from octavo.engine import Engine
from octavo.messages import EngineRequest, Sampling
from octavo.options import EngineOptions
from octavo.startup import build as startup
from octavo.startup.build import start
from octavo.startup.memory import StepBytes
from octavo.startup.warmup import WarmUp
from octavo_kernels import launching
from ranks_in_threads import WorkerThread, logprobs_in, start_ranks
from tiny_models import logprobs_of, random_model, tiny_config
from wide_models import CASES, heads, load_oracle

pytestmark = pytest.mark.gpu

VOCAB = 8003  # no number of ranks divides it
NEW_TOKENS = 8
LIMITS = {"max_num_seqs": 32, "max_num_batched_tokens": 1024}
# fmt: off
# The real widths, with two layers and few experts.
SHAPES = {
    "Llama-3.1-8B": ("llama", CASES["llama"].sizes),
    "Qwen3-30B-A3B": ("qwen3_moe", heads(
        32, 4, 128, hidden_size=2048, moe_intermediate_size=768, num_experts=32,
        num_experts_per_tok=8, mlp_only_layers=[],
    )),
    "Qwen3.5-4B": ("qwen3_5_text", CASES["qwen3_5_dense"].sizes | heads(
        16, 4, 256, hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True,
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
    )),
    "DeepSeek-V3": ("deepseek_v3", {
        "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    }),
    "DeepSeek-V4-Flash": ("deepseek_v4", {
        "hidden_size": 4096, "moe_intermediate_size": 2048, "num_attention_heads": 64,
        "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "sliding_window": 128,
        "swiglu_limit": 10.0, "num_hidden_layers": 2, "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
    }),
}
# fmt: on


def save(name, folder):
    model_type, sizes = SHAPES[name]
    common = {"vocab_size": VOCAB, "initializer_range": sizes["hidden_size"] ** -0.5}
    with torch.device("cuda"):
        random_model(tiny_config(model_type, **common | sizes)).bfloat16().save_pretrained(folder)


def batches():
    """One row, a few and many each reach other kernels."""
    rng = random.Random(0)
    return [
        [
            EngineRequest(
                i, rng.choices(range(VOCAB), k=length), NEW_TOKENS, Sampling(seed=i), logprobs=5
            )
            for i, length in enumerate(lengths)
        ]
        for lengths in ([100], [1, 17, 400, 64, 65], range(1, 21))
    ]


@pytest.fixture
def on_one_gpu(monkeypatch):
    """The ranks share it, each with a stream, and sum over gloo. Rank 0 compiles for all."""
    open_backend, launch, run_worker = group._open_backend, launching.launch, WorkerThread.run

    def launch_unless_compiling(*args, **constants):
        is_follower = isinstance(threading.current_thread(), WorkerThread)
        if not is_follower or launching._diversion.get() is None:
            launch(*args, **constants)

    def follow_in_a_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            run_worker(self)

    cpu = torch.device("cpu")
    monkeypatch.setattr(group, "_open_backend", lambda *args: open_backend(*args[:-1], cpu))
    monkeypatch.setattr(startup, "choose_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(WarmUp, "measure_worst_step", lambda _: StepBytes())
    monkeypatch.setattr(launching, "launch", launch_unless_compiling)
    monkeypatch.setattr(WorkerThread, "run", follow_in_a_stream)


@pytest.mark.parametrize("name", SHAPES)
def test_shards_are_about_as_close_to_float32_as_transformers_is(name, on_one_gpu, tmp_path):
    save(name, tmp_path)
    oracles = [load_oracle(tmp_path, dtype) for dtype in (torch.float32, torch.bfloat16)]
    for num_ranks in (2, 8):
        engine = start_ranks(tmp_path, num_ranks, dtype="bfloat16", enforce_eager=True, **LIMITS)
        our_errors, their_errors = [], []
        for specs in batches():
            for spec, answer in zip(specs, run(engine, specs).values(), strict=True):
                top_ids = torch.tensor([entry.top_ids for entry in answer.logprobs])
                exact, rounded = (
                    logprobs_of(each, spec.prompt, answer.tokens)[-NEW_TOKENS:]
                    .cpu()
                    .gather(1, top_ids)
                    for each in oracles
                )
                our_errors.append(torch.tensor([e.top_logprobs for e in answer.logprobs]) - exact)
                their_errors.append(rounded - exact)
        del engine
        ours, theirs = torch.cat(our_errors).abs(), torch.cat(their_errors).abs()
        print(
            f"{name}, {num_ranks} ranks: median error {ours.median():.4f} / {theirs.median():.4f}"
        )
        # Each rank adds a rounding, and any rounding sends a few tokens to other experts.
        assert ours.median() < 2 * theirs.median()
        assert (ours < 3 * theirs.quantile(0.9)).float().mean() > 0.9
        assert ours[:NEW_TOKENS].median() < 3 * theirs.quantile(0.9)  # the row that ran alone
    shutil.rmtree(tmp_path)


class WorldOfOne(Rendezvous):
    """Alone, NCCL launches a kernel only for a sum that scales. It reads `factor` as it runs."""

    def __init__(self, folder):
        self.factor = torch.ones(1, dtype=torch.float16, device="cuda")
        self._store_path = str(folder / "store")

    def join(self, device):
        self.group = group.Group(self._store_path, 0, 1, device)
        self.group._summing.reduceOp = torch.distributed._make_nccl_premul_sum(self.factor)
        return Shard(0, 1, self.group)


def test_nccl_is_captured_replayed_and_let_go(tmp_path, monkeypatch):
    save("Qwen3-30B-A3B", tmp_path)
    options = SMALL | LIMITS | {"dtype": "float16", "enable_prefix_caching": False}
    plain, world = start_engine(tmp_path, **options), WorldOfOne(tmp_path)
    engine = Engine(*start(EngineOptions(model=str(tmp_path), **options), world)[:3])
    (tmp_path / "store").unlink()

    def distance(specs):
        specs = [replace(spec, sampling=Sampling(logit_bias={7: 100.0})) for spec in specs]
        expected = logprobs_in(run(plain, specs))
        torch.cuda.set_sync_debug_mode("error")
        try:
            return (logprobs_in(run(engine, specs)) - expected).abs().median()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(world.group, "all_reduce", None)  # from here on, only the graphs may sum
    for specs in batches():
        assert distance(specs) < 0.01
    world.factor.zero_()
    assert distance(specs) > 0.05

    engine.close()
    (parting := threading.Thread(target=world.group.abort, daemon=True)).start()
    parting.join(60)
    assert not parting.is_alive()
