"""Each flag of `vllm serve` is honoured, accepted with a notice, or refused with a reason."""

import argparse
import dataclasses
import json
import logging
import shlex
from pathlib import Path

import pytest

from certificates import save_certificate
from octavo import EngineArgs, StartupError
from octavo.engine_args import read_options
from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.vllm_options import (
    ENGINE_OPTIONS,
    RETIRED_OPTIONS,
    SERVER_ONLY,
    SERVER_OPTIONS,
    VLLM_OPTIONS,
)
from octavo_server.cli import parse_args
from octavo_server.cluster import flags as cluster_flags
from octavo_server.commands.serve import read_args

LINES = Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()
SAMPLES = {
    tuple(line.split()[0].split(",")): shlex.split(line)[1:]
    for line in LINES
    if not line.startswith("#")
}
PLAIN = EngineOptions(model="m")


@pytest.fixture(autouse=True)
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def read(flags):
    return read_args(parse_args(["serve", "m", *shlex.split(flags)]))


def name_of(flag):
    return flag.removeprefix("--").removeprefix("no-").replace("-", "_")


@pytest.mark.parametrize("spelling", ["dashes", "underscores", "short"])
def test_every_flag_is_taken_with_a_harmless_value(spelling, tmp_path):
    files = dict(zip(("CERT", "KEY"), save_certificate(tmp_path), strict=True))
    files["EMPTY"] = tmp_path / "empty.yaml"
    files["EMPTY"].touch()
    words = []
    for flags, values in SAMPLES.items():
        flag = flags[-1] if spelling == "short" else flags[0]
        if spelling == "underscores":
            flag = "--" + flag[2:].replace("-", "_")
        words += [flag, *(str(files.get(value, value)) for value in values)]
    options, settings = read(shlex.join([*words, "--enable-lora"]))
    assert len(SAMPLES) > 340
    assert (options.kv_cache_memory_bytes, options.gpu_memory_utilization) == (8 << 30, 0.9)
    assert (options.quantization, settings.api_key) == (None, ["a", "b"])


def test_the_tables_hold_only_vllm_s_names():
    names = {name_of(flags[0]) for flags in SAMPLES}
    without_flags = {"enable_mm_processor_stats", "mamba_config", "model_weights"}
    assert {*ENGINE_OPTIONS, *SERVER_OPTIONS, *SERVER_ONLY} - names == without_flags
    assert names.isdisjoint(RETIRED_OPTIONS)


def test_llm_takes_the_same_harmless_values():
    def in_python(flag, values):
        if not values:
            return (
                not flag.startswith("--no-") if VLLM_OPTIONS[name_of(flag)].form != "list" else []
            )
        try:
            return json.loads(values[0].replace("None", "null"))
        except ValueError:
            return values[0]

    given = {
        name_of(flag): in_python(flag, values)
        for (flag, *_), values in SAMPLES.items()
        if name_of(flag) in VLLM_OPTIONS
    }
    assert given["enable_sleep_mode"] is False
    assert read_options("m", **given)[0] == PLAIN
    assert read_options(**dataclasses.asdict(EngineArgs("m")))[0] == PLAIN
    with pytest.raises(TypeError, match="colour"):
        read_options("m", colour=None)


def test_every_other_value_gets_a_notice_or_a_refusal(notices):
    words = []
    for name, option in VLLM_OPTIONS.items():
        value = '{"image": {"a": 1}}' if option.harmful_key else "7"
        words += ["--" + name] if option.form == "switch" else ["--" + name, value]
    with pytest.raises(StartupError) as raised:
        read(shlex.join(words))
    refused = {name_of(line.split()[0]) for line in str(raised.value).splitlines()}
    noticed = {name_of(line.split()[0]) for line in notices.messages}
    assert refused.isdisjoint(noticed)
    assert refused | noticed == VLLM_OPTIONS.keys() - {"rope_theta"}  # That one is honoured.


@pytest.mark.parametrize(
    "flags",
    [
        "--uds /run/llm.sock",
        "--middleware auth.Check --middleware=",
        "--tokens-only",
        "--enable-ssl-refresh",
        "--h11-max-header-count 20",
        "--max-tokenize-tokens 100",
        "--device-ids 0",
        "--masked-token-ids 0",
        "--watermark-config.key 1",
        "-n 2",
    ],
)
def test_a_restriction_that_octavo_lacks_is_refused(flags):
    with pytest.raises(StartupError, match="is not supported"):
        read(flags)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", 3),
        ("--block-size 1 --load-format fastsafetensors", 2),
        ("-ep -dcp 2 -O3 -ac.backend FLASHINFER -cc.custom_ops+ +a,-b", 5),
        ("--enable-chunked-prefill True --swap-space 4 --enable-reasoning", 3),
        ("--enable-chunked-prefill=false --max-logprobs 100 -O.level=3", 3),
        ("--revision None --max_num_seqs=None -q None --uds None", 0),
        ("--media-io-kwargs.video.num_frames -1 --cpu-offload-gb 0.0 -dp 1", 0),
    ],
)
def test_published_flags_that_leave_the_options_alone(flags, count, notices):
    assert read(flags)[0] == PLAIN
    assert [" has no effect: " in line for line in notices.messages] == [True] * count


def test_older_flags_reach_the_options_that_replaced_them():
    rope = {"rope_type": "yarn", "factor": 4.0}
    flags = f"--task embed --rope-scaling '{json.dumps(rope)}' --hf-overrides.a 1 "
    flags += "--override-pooler-config.pooling_type MEAN --tensor-parallel 2 --kv-cache-memory=9"
    expected = EngineOptions(
        model="m",
        runner="pooling",
        convert="embed",
        hf_overrides={"rope_scaling": rope, "a": 1},
        pooler_config={"pooling_type": "MEAN"},
        tensor_parallel_size=2,
        kv_cache_memory_bytes=9,
    )
    assert read(flags)[0] == expected
    in_python = read_options("m", rope_scaling=rope, spec_method="ngram", spec_tokens=2)[0]
    assert in_python.hf_overrides == {"rope_scaling": rope}
    assert in_python.speculative_config == {"method": "ngram", "num_speculative_tokens": 2}
    assert not read("--enable-log-requests --disable-log-requests")[1].enable_log_requests


def test_no_message_holds_a_secret(notices):
    options, _ = read("--hf-token 'hf_s3cret\n' --model-loader-extra-config.password s3cret")
    assert options.hf_token == "hf_s3cret"
    shown = [repr(options), repr(EngineArgs("m", hf_token="s3cret")), *notices.messages]
    for flags in ("--hf-token 's3cret 2'", "--kv-transfer-config.a s3cret", "--api-key -rs3cret"):
        with pytest.raises((StartupError, argparse.ArgumentError)) as raised:
            read(flags)
        shown.append(str(raised.value))
    assert len(shown) == 6
    assert "s3cret" not in "".join(shown)
    assert (read("--hf-token")[0].hf_token, read("--hf-token=")[0].hf_token) == (True, None)


def test_a_slip_in_the_tls_flags_stops_the_start(tmp_path):
    certificate, key = save_certificate(tmp_path)
    other, locked = save_certificate(tmp_path, "other", password="abcd")
    good = f"--ssl-certfile {certificate} --ssl-keyfile {key}"
    for flags, words in {
        "--ssl-certfile=": "needs --ssl-certfile",
        f"--ssl-keyfile {key}": "needs --ssl-certfile",
        "--ssl-cert-reqs 2": "needs --ssl-certfile",
        f"--ssl-certfile {tmp_path}/absent": "No such file",
        f"--ssl-certfile {other} --ssl-keyfile {key}": "mismatch",
        f"--ssl-certfile {other} --ssl-keyfile {locked}": "is encrypted",
        f"{good} --ssl-cert-reqs 2": "needs --ssl-ca-certs",
        f"{good} --ssl-ca-certs {key}": "--ssl-ca-certs cannot",
        f"{good} --ssl-ciphers rot13": "--ssl-ciphers cannot",
    }.items():
        with pytest.raises(StartupError, match=words):
            read(flags)
    with pytest.raises(StartupError, match="cluster cannot take the --ssl flags"):
        cluster_flags.read_args(parse_args(["cluster", "m", *good.split()]))


def test_traces_without_opentelemetry_name_the_packages(monkeypatch):
    monkeypatch.setattr("octavo_server.tracing.exporter.find_spec", lambda name: None)
    with pytest.raises(StartupError, match="pip install opentelemetry-sdk opentelemetry-exporter"):
        read("--otlp-traces-endpoint http://127.0.0.1:4318")


def test_a_protocol_for_traces_that_is_unknown(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(StartupError, match="cannot be sent by 'http/json'"):
        read("--otlp-traces-endpoint http://127.0.0.1:4318")
