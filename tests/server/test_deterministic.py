"""With `--deterministic`, an answer under load is the answer alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from server.serving import Server


@pytest.mark.gpu
def test_load_changes_no_bit(model_folder):
    rng = random.Random(0)
    prefix = rng.choices(range(3, 300), k=500)
    settings = {"max_tokens": 70, "logprobs": 2, "ignore_eos": True}
    bodies = [
        {"prompt": prefix[: rng.randrange(500)] + rng.choices(range(3, 300), k=9), "seed": seed}
        for seed in range(200)
    ]
    limits = ["--num-gpu-blocks-override=48", "--max-num-batched-tokens=200", "--max-model-len=1k"]
    with Server(model_folder, "--dtype=bfloat16", "--deterministic", *limits).ready() as server:

        def answer(body):
            return server.call("/v1/completions", body | settings)[1]["choices"]

        alone = [answer(body) for body in bodies]
        with ThreadPoolExecutor(64) as pool:
            assert list(pool.map(answer, bodies[::-1])) == alone[::-1]
        assert server.metric("num_preemptions_total") > 0
