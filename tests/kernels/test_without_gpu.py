"""Without a GPU, the kernels still run in Triton's interpreter and compile for real cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compiling import ADA, GPUS, HOPPER, SHARED_KIB, compile_for
from driving import run, start_engine
from octavo.messages import EngineRequest
from octavo_kernels import Norm, Quantized, linear
from octavo_kernels.dense.linear import FUSED_ROW_COUNTS
from tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real")

SUBJECTS = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})
NUM_PARTS = 4  # Each costs a process's start, and with fewer one worker would wait for the other.
MODELS = {
    "wide": ("qwen3", "bfloat16", {"head_dim": 128, "hidden_size": 1024, "num_attention_heads": 8}),
    "awkward": (
        "mistral",
        "float16",
        {"head_dim": 256, "num_attention_heads": 7, "hidden_size": 84},
    ),
    "float32": ("gpt_neox", "float32", {"hidden_size": 320}),
}


@pytest.mark.parametrize("part", range(NUM_PARTS))
def test_interpreted(part):
    pytest.importorskip("triton")
    # Triton decides at import whether it interprets, hence a process of its own.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-m",
        "not compiles",
        *SUBJECTS[part::NUM_PARTS],
    ]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(
    ("model", "gpu"),
    # Ada has Ampere's kernels and less shared memory, so the unusual models need only it.
    [*(("wide", gpu) for gpu in GPUS), ("awkward", ADA), ("awkward", HOPPER), ("float32", ADA)],
    ids=lambda value: value if value in MODELS else f"sm_{value.architecture}",
)
def test_compiles_within_shared_memory(model, gpu, tmp_path, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)
    model_type, dtype, changes = MODELS[model]
    engine = start_engine(
        save_tiny_model(model_type, tmp_path, num_hidden_layers=1, **changes), dtype=dtype
    )
    for length in (*(count for count in FUSED_ROW_COUNTS if count <= 512), 200):  # its context
        run(engine, [EngineRequest(0, [3] * length, 1, logprobs=1)])

    assert len({kernel.name for kernel in compiled}) >= 9
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_KIB[gpu.architecture] << 10, kernel.name
        if kernel.name.startswith("hopper_"):  # short of registers, ptxas waits after every matmul
            waits = kernel.asm["ptx"].count("wgmma.wait_group")
            assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= waits, kernel.name


@pytest.mark.parametrize("num_tokens", FUSED_ROW_COUNTS[1:])
def test_hoppers_projections_fit_at_real_widths(num_tokens, monkeypatch):
    compiled = compile_for(HOPPER, monkeypatch)
    for out_width, in_width, activation in [
        (6144, 4096, None),
        (4096, 14336, None),
        (8192, 28672, None),
        (128256, 4096, None),
        (6144, 1024, "silu"),
        (28672, 4096, "silu"),
    ]:
        x, weight = (
            torch.empty(rows, in_width, dtype=torch.bfloat16, device="meta")
            for rows in (num_tokens, out_width)
        )
        linear(x, weight, activation=activation, gated=bool(activation))
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[90] << 10


@pytest.mark.parametrize("width", [4096, 8192, 16384])
def test_one_token_holds_its_weights_in_registers(width, monkeypatch):
    compiled = compile_for(HOPPER, monkeypatch)
    weight = torch.empty(2 * width, width, dtype=torch.bfloat16, device="meta")
    in_blocks = Quantized(weight.to(torch.float8_e4m3fn), weight[:, ::128].float())
    for matrix in (weight, in_blocks):
        linear(weight[:1], matrix, norm=Norm(weight[0], 1e-5), activation="silu", gated=True)
    spills = [kernel.asm["sass"].count("STL") for kernel in compiled]
    assert len(spills) == 2 and max(spills) < 16
