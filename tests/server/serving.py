"""Runs `octavo serve` as a user would: a real process on a real socket."""

import http.client
import json
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

OCTAVO = [sys.executable, "-P", "-m", "octavo_server"]
PATIENCE_S = 180
# A small pool, so that several servers can share one GPU.
SMALL = ["--dtype=float32", "--num-gpu-blocks-override=512", "--enforce-eager"]
_PATHS = [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]
FAULTS = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}  # a server's environment


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_readable(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])


def bulky(n):
    """A request whose answer has most of a megabyte for each choice: more than sockets buffer."""
    return {"prompt": [9] * 590, "prompt_logprobs": 20, "max_tokens": 0, "n": n}


class Server:
    command = "serve"

    def __init__(self, *arguments, key="none", env=None):
        self.key = key
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*OCTAVO, self.command, "--port=0", *map(str, arguments)]
        # A tiny model gains nothing from threads, and loses much when the machine is busy.
        env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def ready(self):
        def port():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at http://127.0.0.1:(\d+)\n", self.log)

        self.port = int(wait_for(port)[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key, max_retries=0)
        return self

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    @property
    def engine(self):
        return wait_for(lambda: self._children("process.main"))[0]

    def hold_a_trial(self):
        """The connection of a request whose grammar is on trial, and that process, stopped."""
        choices = [str(number) for number in range(100_000)]
        connection = self.send("/v1/completions", {"prompt": [5], "guided_choice": choices})
        (trial,) = wait_for(lambda: self._children("trial.py"))
        wait_for(lambda: trial.num_threads() > 1)  # it has begun to compile
        trial.suspend()
        return connection, trial

    def _children(self, name):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if any(w.endswith(name) for w in child.cmdline())]

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the response not yet read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        if headers is None:
            headers = {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the body: parsed if it is JSON."""
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        content = self.read(response)
        connection.close()
        return response.status, content

    @staticmethod
    def read(response):
        content = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return json.loads(content) if is_json else content

    def samples(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value
