"""Where torch or Triton lacks a private or experimental name, the plain path runs."""

import re
from pathlib import Path

import pytest
import torch

import octavo_kernels
from compiling import HOPPER, compile_for
from octavo_kernels import Format, gluon_names, linear, quickest_format


@pytest.fixture
def gluon():
    gluon_names.has_gluon.cache_clear()
    yield pytest.importorskip("triton.experimental.gluon")
    gluon_names.has_gluon.cache_clear()


def test_every_gluon_name_in_use_is_asked_for(gluon):
    sources = [path.read_text() for path in Path(octavo_kernels.__file__).parent.rglob("*.py")]
    use = re.compile(r"(?<![\w.])(?:gl|gluon|tma|mbarrier|async_copy)\.(\w+)")
    used = {name for text in sources if "import gluon" in text for name in use.findall(text)}
    assert "warp_specialize" in used
    assert not used - set(re.findall(r"\w+", " ".join(gluon_names.NEEDED.values())))
    assert HOPPER.runs_hopper_kernels


@pytest.mark.compiles
def test_without_a_gluon_name_hopper_takes_the_plain_kernels(gluon, monkeypatch):
    monkeypatch.delattr(gluon.language, "warp_specialize")
    compiled = compile_for(HOPPER, monkeypatch)
    x = torch.empty(8, 128, dtype=torch.bfloat16)
    format = quickest_format(Format("int4", 128), (64, 128), x.dtype, x.device)
    linear(x, octavo_kernels.Quantized.empty(format, (64, 128), x.device))
    assert [kernel.name for kernel in compiled] == ["_tiled_kernel"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_torch_s_undocumented_ops_a_cpu_multiplies_plain_weights(monkeypatch, dtype):
    for namespace in ("mkldnn", "quantized"):
        monkeypatch.setattr(torch.ops, namespace, object())
    weight, x = torch.randn(8, 16).bfloat16().to(dtype), torch.randn(4, 16, dtype=dtype)
    assert octavo_kernels.prepack_weight(weight) is weight
    torch.testing.assert_close(linear(x, weight), x @ weight.T)
