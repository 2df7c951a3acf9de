"""RoPE's frequencies and ALiBi's slopes against transformers."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from octavo_kernels import Frequencies, alibi_slopes

SHORT, LONG = ([1 + pair * step for pair in range(32)] for step in (0.01, 1.5))


def assert_matches(actual, kind, seq_len=None, **fields):
    rope = {"rope_type": kind, "rope_theta": 5e5, "factor": 8.0} | fields
    if kind != "linear":
        rope["original_max_position_embeddings"] = 4096
    config = LlamaConfig(head_dim=64, max_position_embeddings=32768, rope_parameters=rope)
    values, magnitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=seq_len)
    torch.testing.assert_close(actual.values, values, rtol=2e-6, atol=0)
    assert actual.magnitude == pytest.approx(magnitude)


def test_linear_and_llama3():
    assert_matches(Frequencies.linear(64, 5e5, 8.0), "linear")
    fields = {"low_freq_factor": 2.0, "high_freq_factor": 16.0}
    assert_matches(Frequencies.llama3(64, 5e5, 8.0, 4096, **fields), "llama3", **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        {"mscale": 0.7, "mscale_all_dim": 1.3},
        {"attention_factor": 1.5},
    ],
)
def test_yarn(fields):
    assert_matches(Frequencies.yarn(64, 5e5, 8.0, 4096, **fields), "yarn", **fields)


@pytest.mark.parametrize(("length", "factors"), [(4096, SHORT), (4097, LONG)])
def test_longrope(length, factors):
    actual = Frequencies.longrope(64, 5e5, 8.0, 4096, factors)
    assert_matches(actual, "longrope", length, short_factor=SHORT, long_factor=LONG)


def test_alibi_slopes():
    for heads in range(1, 129):
        expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        torch.testing.assert_close(alibi_slopes(heads), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("rotated_dim", lambda: Frequencies.plain(7)),
        ("theta", lambda: Frequencies.plain(8, float("nan"))),
        ("theta", lambda: Frequencies.yarn(8, 1.0, 2.0, 64)),
        ("factor", lambda: Frequencies.linear(8, 1e4, 0.0)),
        ("high_freq_factor", lambda: Frequencies.llama3(8, 1e4, 2.0, 64, high_freq_factor=1.0)),
        ("pair_factors", lambda: Frequencies.longrope(8, 1e4, 2.0, 64, [1.0] * 3)),
        ("num_heads", lambda: alibi_slopes(0)),
    ],
)
def test_refuses(name, build):
    with pytest.raises(ValueError, match=f"^{name} "):
        build()
