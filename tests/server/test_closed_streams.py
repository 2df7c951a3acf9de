"""Supervisors and scripts may start the server with its standard streams closed."""

import json
import os
import subprocess
import sys
from urllib.request import urlopen

import psutil

from server.serving import OCTAVO, PATIENCE_S, SMALL, wait_for


def test_it_serves_and_exits_cleanly_with_all_three_closed(model_folder):
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *OCTAVO, "serve", model_folder]
    with subprocess.Popen([*command, "--port=0", *SMALL]) as process:

        def listening():
            assert process.poll() is None
            return psutil.Process(process.pid).net_connections()

        try:
            url = f"http://127.0.0.1:{wait_for(listening)[0].laddr.port}/v1/completions"
            body = {"prompt": "a", "guided_choice": ["yes"]}
            with urlopen(url, json.dumps(body).encode(), PATIENCE_S) as response:
                assert json.load(response)["choices"][0]["text"] == "yes"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_progress_bar_outlives_the_reader_of_the_log():
    code = "import tqdm, octavo.streams as s; s.ignore_stderr_failures(); [*tqdm.trange(3)]"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as log:
        assert subprocess.run([sys.executable, "-c", code], stderr=log).returncode == 0
