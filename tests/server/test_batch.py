"""`octavo run-batch` as a real process, against the answers of a real server."""

import json
import os
import signal
import subprocess

import psutil

from server.serving import OCTAVO, PATIENCE_S, SMALL, wait_for

MESSAGES = [{"role": "user", "content": "Hello"}]
# Each body, and the field of its answer that holds no id and no time.
KINDS = {
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 5, "n": 3}, "choices"),
    "/v1/completions": ({"prompt": ["a", "b c"], "max_tokens": 3, "n": 4}, "choices"),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": 16}, "status"),
    "/v1/messages": ({"model": "tiny", "messages": MESSAGES, "max_tokens": 4}, "content"),
    "/tokenize": ({"prompt": "Hello"}, "tokens"),
    "/v1/embeddings": ({"input": "Hello"}, "error"),
}


def line(custom_id, url, body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"


def start(model_folder, *words, **streams):
    command = [*OCTAVO, "run-batch", f"--model={model_folder}", "--served-model-name=tiny"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "VLLM_API_KEY": "for servers"}
    return subprocess.Popen(
        [*command, *SMALL, *map(str, words)], stderr=subprocess.PIPE, text=True, env=env, **streams
    )


def test_piped_lines_get_the_routes_answers_in_order_through_a_short_queue(model_folder, server):
    urls = list(KINDS) * 4
    lines = [line(f"é{index}", url, KINDS[url][0]) for index, url in enumerate(urls)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    job = start(model_folder, "-i", "-", "-o", "/dev/stdout", "--max-num-queued-reqs=8", **pipes)
    output, log = job.communicate("".join(["{\n", "\n", *lines, lines[0]]), PATIENCE_S)
    assert job.returncode == 0 and "Finished: 20 answered, 6 failed" in log, log
    unreadable, *results, duplicate = map(json.loads, output.splitlines())

    assert [each["custom_id"] for each in results] == [f"é{index}" for index in range(len(urls))]
    expected = {url: server.call(url, body) for url, (body, _) in KINDS.items()}
    for url, result in zip(urls, results, strict=True):
        (status, body), field, response = expected[url], KINDS[url][1], result["response"]
        assert (response["status_code"], response["body"][field]) == (status, body[field])
        assert (result["error"] is None) == (status == 200)
    assert (unreadable["custom_id"], unreadable["error"]["line"]) == (None, 1)
    assert "line 3 has the same" in duplicate["error"]["message"]
    assert len({each["id"] for each in [unreadable, *results, duplicate]}) == len(urls) + 2


def test_a_job_survives_ctrl_c_and_the_death_of_its_engine(model_folder, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    lengths = [1 + index * 7 % 12 for index in range(300)]
    body = {"prompt": [5], "ignore_eos": True, "temperature": 2, "return_token_ids": True}
    source.write_text(
        "".join(line(i, "/v1/completions", body | {"max_tokens": n}) for i, n in enumerate(lengths))
    )
    target.touch()
    words = "-i", source, "-o", target, "--seed=1"

    def kill_engine(job):
        for child in psutil.Process(job.pid).children():
            child.kill()

    kept = []
    for stop, status in [(lambda job: job.send_signal(signal.SIGINT), 130), (kill_engine, 1)]:
        job = start(model_folder, *words, "--max-num-seqs=1")  # slow enough to be stopped
        wanted = len(kept) + 8
        wait_for(lambda: job.poll() or target.read_text().count("\n") >= wanted)  # noqa: B023
        stop(job)
        log = job.communicate(timeout=PATIENCE_S)[1]
        assert job.returncode == status and "resumes the job" in log, log
        assert "Traceback" not in log and " 0 failed" in log, log
        written = target.read_text().splitlines()
        assert written[: len(kept)] == kept
        kept = written
    target.write_text("\n".join([*kept, kept[0][:40]]))  # as SIGKILL may leave it

    job = start(model_folder, *words)
    log = job.communicate(timeout=PATIENCE_S)[1]
    assert job.returncode == 0 and f"Finished: {300 - len(kept)} answered, 0 failed" in log, log
    written = target.read_text().splitlines()
    assert set(kept) < set(written)
    results = [json.loads(text) for text in written]
    assert [each["custom_id"] for each in results] == list(range(300))
    tokens = [each["response"]["body"]["choices"][0]["token_ids"] for each in results]
    assert list(map(len, tokens)) == lengths
    # No run draws the seeds of an earlier one again.
    openings = [tuple(each[:5]) for each in tokens if len(each) >= 5]
    assert len(set(openings)) == len(openings)
