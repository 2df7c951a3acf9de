"""Compiles the kernels for real cards on a machine that has none."""

from types import SimpleNamespace

import pytest

from octavo_kernels import launching

SHARED_KIB = {80: 163, 89: 99, 90: 227}
AMPERE, ADA, HOPPER = GPUS = launching.Gpu(80, 108), launching.Gpu(89, 128), launching.Gpu(90, 132)


def pretend(gpu, monkeypatch):
    triton = pytest.importorskip("triton")
    target = triton.backends.compiler.GPUTarget("cuda", gpu.architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launching, "gpu_of", lambda _: gpu)


def compile_for(gpu, monkeypatch):
    """From here on ops only compile, for `gpu`, into the list that is returned."""
    pretend(gpu, monkeypatch)
    compiled = []

    def compile_(kernel, args, constants):
        compiled.append(kernel.warmup(*args, grid=(1,), **constants))

    monkeypatch.setattr(launching, "_diversion", SimpleNamespace(get=lambda: compile_))
    return compiled
