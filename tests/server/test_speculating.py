"""A server that speculates: its answers, and where it shows how well the drafts do."""

import re

import pytest

from octavo_server.cli import main, parse_args
from octavo_server.commands.serve import read_args
from octavo_server.load.results import load_run
from server.serving import SMALL, Server, wait_for


@pytest.mark.parametrize(
    "flags",
    [
        ["--speculative-config", '{\n"method": "mtp", "num_speculative_tokens": 1\n}'],
        ["--speculative-config.method", "mtp", "--speculative_config.num_speculative_tokens=1"],
        ["-sc", '{"method": "mtp"}', "--spec-tokens", "1"],
        ["--spec-method", "mtp", "-sc.num_speculative_tokens", "1"],
    ],
)
def test_each_spelling_of_the_configuration(flags):
    options, _ = read_args(parse_args(["serve", "m", *flags]))
    assert options.speculative_config == {"method": "mtp", "num_speculative_tokens": 1}


def test_answers_metrics_the_status_line_and_the_load_tester(
    model_folder, client, tmp_path, capsys
):
    """The model drafts for itself, so every draft is accepted."""
    pinned = ["-sc.num_speculative_tokens_per_batch_size", "[[1, 64, 2]]"]
    with Server(
        model_folder, *SMALL, "--spec-method=draft_model", "--spec-model", model_folder, *pinned
    ) as server:
        fields = {"model": "", "prompt": "Hello", "max_tokens": 31, "temperature": 1, "seed": 3}
        fields["extra_body"] = {"ignore_eos": True}
        chunks = list(server.ready().client.completions.create(stream=True, **fields))
        text = "".join(chunk.choices[0].text for chunk in chunks)
        assert (len(chunks), text) == (31, client.completions.create(**fields).choices[0].text)
        counts = [
            server.metric(f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        ]
        assert counts == [10, 20, 20]
        assert server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="1") == 10
        assert server.metric("inter_token_latency_seconds_count") == 10

        load = "--num-prompts 2 --vocab-size 500 --input-len 8 --output-len 16 --ignore-eos"
        result = f"--result-filename={tmp_path / 'run'}"
        main(["bench", "serve", "--base-url", server.url, *load.split(), result])
        assert load_run(tmp_path / "run").points[0].accepted_length == 3
        assert re.search(r"accepted(?s:.*)3\.00", capsys.readouterr().out)
        wait_for(lambda: "accepted length 3.00" in server.log)
