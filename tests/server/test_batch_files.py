"""The files of `octavo run-batch`, without an engine."""

import gzip
import json
import os
import random
import shutil
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from octavo import StartupError
from octavo.options import EngineOptions
from octavo_server.api import adapters, training
from octavo_server.api.app import _ROUTES
from octavo_server.batch import command, source
from octavo_server.batch.fingerprint import fingerprint
from octavo_server.batch.job import run_job
from octavo_server.batch.ledger import Ledger
from octavo_server.batch.lines import URLS, Answer, read_request, write_result
from octavo_server.batch.output import open_output
from octavo_server.cli import parse_args
from octavo_server.settings import Settings

MODEL = "0123456789ab"


def line(custom_id="a", **changes):
    fields = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "é\u2028"}}
    return json.dumps({"custom_id": custom_id, **fields, **changes}, ensure_ascii=False).encode()


LINES = [line(name) for name in "abc"]


@contextmanager
def job(path, lines=LINES, model=MODEL):
    """Yields the requests that are left, what answers one, and the output."""
    with closing(Ledger()) as ledger:
        for number, text in enumerate(lines, 1):
            ledger.add(read_request(number, text))
        with open_output(str(path), ledger, model) as output:

            def answer(request, status=200):
                reply = Answer(200, b'"\xc3\xa9"') if status == 200 else Answer.of(status, "no")
                output.write(request.number, write_result(model, request, reply))

            yield list(ledger.unanswered()), answer, output


def complete(path, lines=LINES, model=MODEL):
    """Answers backwards what is left, and returns those ids."""
    with job(path, lines, model) as (left, answer, output):
        for request in reversed(left):
            answer(request)
        output.finish()
    return [json.loads(request.custom_id) for request in left]


def ids_in(content):
    return [json.loads(text)["custom_id"] for text in content.splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.mark.parametrize(
    ("text", "custom_id", "problem"),
    [
        (line()[:-9], None, "The line is cut short"),
        (line() + b",", None, "more follows its first value at column"),
        (line(body={"temperature": float("nan")}), None, "NaN is not a number"),
        (line().replace("é".encode(), b"\xe9").replace(b'"a"', b'"\xe9"'), None, "not UTF-8"),
        (b'{"body":' + b"[" * 100_000, None, "nested more than"),
        (b"[%b]" % line(), None, "not a JSON object"),
        (b'{"prompt": "x"}', None, "custom_id is required"),
        (line(["a"]), None, "custom_id must be a string"),
        (line("a" * 5000), None, "custom_id must be a string"),
        (line(7, method="GET"), 7, "method must be POST"),
        (line(url="/v1/load_lora_adapter"), "a", "which is not supported: choose from"),
        (line(url=["/v1/completions"]), "a", "which is not supported"),
        (line(body=None), "a", "body is required"),
        (line(body="{}"), "a", "body must be an object"),
        (line(body={"stream": True}), "a", "stream is not supported"),
        (line(body={"stream": "true"}), "a", "stream is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_explained(text, custom_id, problem):
    request = read_request(1, text)
    assert problem in request.problem
    assert json.loads(request.custom_id) == custom_id


def test_every_route_that_answers_a_body_is_taken():
    posts = {route.path for route in _ROUTES if "POST" in route.methods}
    posts -= {route.path for module in (adapters, training) for route in module.router.routes}
    assert set(URLS) == posts


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r", b" \n\xef\xbb\xbf"])
def test_line_ends_marks_and_blank_lines(tmp_path, end):
    (path := tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + end.join([line(), b"", b"\xff", b"x"]))
    assert list(source.read_lines(str(path))) == [(1, line()), (3, b"\xff"), (4, b"x")]


def test_a_line_over_the_limit_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 4)
    (path := tmp_path / "in").write_bytes(b"abc\nabcdefgh\nabcdefg\nd")
    assert list(source.read_lines(str(path))) == [(1, b"abc"), (2, None), (3, None), (4, b"d")]
    assert "MiB long" in read_request(2, None).problem


def test_a_url_is_read_whole_or_not_at_all():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", "4" if self.path == "/whole" else "9")
            self.end_headers()
            self.wfile.write(b"a\nb\n")

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=lambda: [host.handle_request() for _ in "12"], daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}"
        assert list(source.read_lines(f"{url}/whole")) == [(1, b"a"), (2, b"b")]
        with pytest.raises(StartupError, match=r"/cut cannot be read: .* 5 bytes early"):
            list(source.read_lines(f"{url}/cut?signature=secret"))


def test_a_job_resumes_after_a_kill_at_any_byte(out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with job(out) as (requests, answer, _):
        answer(requests[2])
        answer(requests[0])
    written = out.read_bytes()
    first, second = written.splitlines()
    for size in range(len(written) + 1):
        out.write_bytes(written[:size])
        kept = [text for text in (first, second) if text in written[:size]]
        assert complete(out) == [name for name in "abc" if name not in ids_in(b"\n".join(kept))]
        assert ids_in(out.read_bytes()) == ["a", "b", "c"]
        assert set(kept) <= set(out.read_bytes().splitlines())
    out.write_bytes(first + b"\n" + bytes(100))
    assert complete(out) == ["a", "b"]
    assert os.listdir(out.parent) == [out.name]


def test_failed_lines_run_again_and_the_input_may_grow(out):
    with job(out) as (requests, answer, _):
        for request, status in zip(requests, [400, 200, 500], strict=True):
            answer(request, status)
    mended = [line("new"), LINES[2], LINES[1], line("a", body={"prompt": "mended"})]
    with job(out, mended):
        assert ids_in(out.read_bytes()) == ["b"]
    assert complete(out, mended) == ["new", "c", "a"]
    assert ids_in(out.read_bytes()) == ["new", "c", "b", "a"]
    assert complete(out, mended) == []


def test_another_jobs_output_is_left_as_it_is(out):
    complete(out)
    ours = out.read_bytes()
    changed = [*LINES[:2], line("c", body={"prompt": "other"})]
    for content, lines, model, problem in [
        (ours + b'{"id', changed, MODEL, 'line 3 answers a request .custom_id "c"'),
        (ours, LINES[1:], MODEL, "line 1 answers a request"),
        (ours, LINES, "f" * 12, "another model"),
        (ours * 2, LINES, MODEL, "line 4 is a second result"),
        (ours[:50] + b"\n" + ours, LINES, MODEL, "line 1 is damaged"),
        (b'{"id":"batch_req_1","custom_id":"a","error":null}', LINES, MODEL, "is damaged"),
        (LINES[0], LINES, MODEL, "not a result"),
        (bytes(100), LINES, MODEL, "not a result"),
    ]:
        out.write_bytes(content)
        with pytest.raises(StartupError, match=problem):
            complete(out, lines, model)
        assert out.read_bytes() == content


def test_one_job_at_a_time_even_after_sorting(out):
    with job(out) as (requests, answer, output):
        for request in reversed(requests):
            answer(request)
        for step in (lambda: None, output.finish):
            step()
            with pytest.raises(StartupError, match="Another job"):
                complete(out)


def test_sorting_keeps_a_link_and_the_mode(out):
    (target := out.with_name("target")).touch()
    target.chmod(0o640)
    out.symlink_to(target)
    complete(out)
    assert out.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert ids_in(target.read_bytes()) == ["a", "b", "c"]


def test_a_pipe_gets_each_result_once_the_earlier_ones_have_gone():
    reader, writer = os.pipe()
    with job(f"/dev/fd/{writer}") as (requests, answer, _):
        answer(requests[2])
        answer(requests[0])
        assert ids_in(os.read(reader, 9999)) == ["a"]
        answer(requests[1])
        assert ids_in(os.read(reader, 9999)) == ["b", "c"]
    os.close(reader)
    os.close(writer)


def test_the_fingerprint_follows_the_answers_and_not_the_place(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(weights := random.Random(0).randbytes(2**20))
    options, settings = EngineOptions(model=str(folder)), Settings()
    before = fingerprint(options, settings)
    moved = str(shutil.copytree(folder, tmp_path / "moved"))
    assert fingerprint(replace(options, model=moved, max_num_seqs=1), settings) == before
    assert fingerprint(replace(options, quantization="fp8"), settings) != before
    assert fingerprint(options, Settings(chat_template="{{ messages }}")) != before
    assert fingerprint(options, Settings(lora_modules=[("a", moved)])) != before
    (folder / "model.safetensors").write_bytes(weights[:-50_000] + bytes(50_000))
    assert fingerprint(options, settings) != before


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n", "is empty"),
        (gzip.compress(line(), mtime=0), "compressed with gzip"),
        (line().decode().encode("utf-16"), "in UTF-16"),
        (json.dumps([json.loads(line())], indent=1).encode(), "Line 1: .* not a JSON object"),
    ],
    ids=["empty", "gzip", "utf-16", "array"],
)
def test_a_file_of_another_kind_is_refused_before_anything_starts(out, content, problem):
    (path := out.with_name("in")).write_bytes(content)
    with pytest.raises(StartupError, match=problem):
        run_job(str(path), str(out), EngineOptions(model="/none"), Settings())
    assert not out.exists()


def test_the_input_is_not_the_output(out):
    (path := out.with_name("in")).write_bytes(line())
    out.hardlink_to(path)
    with pytest.raises(StartupError, match="the same file"):
        run_job(str(path), str(out), EngineOptions(model="/none"), Settings())


def test_flags(tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: m\napi-key: k\ninput-file: a\nseed: 3")
    args = parse_args(["run-batch", "--config", str(config), "-o", "-"])
    options, settings = command.read_args(args)
    assert (args.input_file, args.output_file, options.model, options.seed) == ("a", "-", "m", 3)
    assert not settings.api_key
    with pytest.raises(StartupError, match=r"(?s)--model.*-i takes.*be a URL.*enable-metrics"):
        command.read_args(parse_args(["run-batch", "-i=s3://a", "-o=http://b", "--enable-metrics"]))
