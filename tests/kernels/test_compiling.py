"""Kernels are compiled in helper processes, and found in the cache by their caller."""

import subprocess
import sys

import psutil
import pytest
import torch

from compiling import HOPPER, pretend
from octavo_kernels import (
    Norm,
    Quantized,
    compile_helpers,
    compile_only,
    linear,
    overlapped_launches,
)

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    triton.knobs.runtime.interpret, reason="the interpreter compiles nothing"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def compile_ops(monkeypatch, tmp_path):
    """Compiles as a new process would. Returns whether each kernel was found in the cache."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if DEVICE == "cpu":
        pretend(HOPPER, monkeypatch)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(triton.compiler.CompiledKernel, "run", None)
    x, weight = (torch.ones(rows, 1056, dtype=torch.bfloat16, device=DEVICE) for rows in (4, 96))

    def run(helpers=None):
        found, kernels = [], set()

        def listen(*, src, cache_hit, **_):
            found.append(cache_hit)
            kernels.add(src.fn)

        monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
        with compile_only(2, helpers), overlapped_launches():
            for _ in range(2):
                linear(x, Quantized.nearest(weight), norm=Norm(x[0], 1e-6))
                linear(x[:1, 1:], weight[:, 1:].contiguous())  # at an address that is not aligned
        for kernel in kernels:
            kernel.device_caches.clear()
        return found

    return run


def test_helpers_compile_what_is_new_and_then_end(compile_ops, monkeypatch):
    before = psutil.Process().children(recursive=True)
    with compile_helpers(2) as helpers:
        assert set(psutil.Process().children()) - set(before)
        found = compile_ops(helpers)
    assert len(found) >= 2 and all(found)
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("nothing is new"))
    assert len(compile_ops()) == len(found)


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_without_helpers_the_caller_compiles(compile_ops, python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    found = compile_ops()
    assert len(found) >= 2 and not any(found)
