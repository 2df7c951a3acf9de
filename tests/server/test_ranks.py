"""A server whose model is split over two processes."""

from contextlib import suppress

import openai
import pytest

from server.serving import PATIENCE_S, SMALL, Server, has_ended

PROMPT = [5, 80, 300]


def test_it_streams_until_a_rank_dies_and_then_exits(model_folder, reference):
    def stream(max_tokens):
        return server.client.completions.create(
            model="", prompt=PROMPT, max_tokens=max_tokens, temperature=0, stream=True,
            extra_body={"ignore_eos": True},
        )  # fmt: skip

    with Server(model_folder, *SMALL, "-tp", "2", "--device=cpu") as server:
        server.ready()
        text = "".join(chunk.choices[0].text for chunk in stream(12))
        assert text == reference.text(reference.greedy(PROMPT, 12))

        engine, [worker] = server.engine, server.engine.children()
        worker.suspend()  # so that the request is surely open
        cut_off = stream(12)
        worker.kill()
        with pytest.raises(openai.APIError, match="engine exited"):
            list(cut_off)
        with suppress(ConnectionError):
            assert server.call("/health")[0] == 503
        assert server.process.wait(PATIENCE_S) == 1
        assert has_ended(engine)
        assert "Rank 1 was killed" in server.log and "Traceback" not in server.log
