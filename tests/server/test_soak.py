"""Mixed and odd traffic, with every feature at once. `SOAK_REQUESTS=100000` is the long form."""

import os

import psutil
import pytest

from server.busy_servers import CONTEXT, POOLING_PATHS, QUEUE, busy_servers
from server.fuzzing import Fuzzer
from server.serving import wait_for
from server.soaking import CHAT, COMPLETIONS, Soak

NUM_REQUESTS = int(os.environ.get("SOAK_REQUESTS", 800))
NUM_WAVES, NUM_ROUNDS = max(4, NUM_REQUESTS // 1000), max(48, NUM_REQUESTS // 50)
MAX_GROWTH_MIB = 8  # in any process, after the first half
GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with busy_servers(tmp_path_factory.mktemp("busy")) as running:
        yield running
        assert "Traceback" not in running.generator.log + running.embedder.log


def is_idle(server):
    return not any(map(server.metric, GAUGES))


def test_mixed_traffic_leaves_nothing_behind(busy):
    servers = generator, _ = busy.generator, busy.embedder
    front_ends = [psutil.Process(each.process.pid) for each in servers]
    processes = [x for each in front_ends for x in (each, *each.children())]
    soak, memory = Soak(busy, seed=0), []
    num_files = {each: each.num_fds() for each in processes}
    for wave in range(NUM_WAVES):
        soak.wave(NUM_REQUESTS // NUM_WAVES, overloads=wave % 4 == 0)
        wait_for(lambda: all(map(is_idle, servers)))
        wait_for(lambda: all(each.num_fds() <= count for each, count in num_files.items()))
        # Sleep trims the heap, so sizes can be compared only just after one.
        assert all(x.call(path, b"")[0] == 200 for x in servers for path in ("/sleep", "/wake_up"))
        memory.append([round(each.memory_info().rss / 2**20, 1) for each in processes])
        print(soak.outcomes.total(), "requests; MiB in each process:", *memory[-1])
    counts = [
        generator.metric("num_preemptions_total"),
        generator.metric("spec_decode_num_accepted_tokens_total"),
        *(each.metric("external_prefix_cache_hits_total") for each in servers),
    ]
    print(dict(soak.outcomes), "preemptions, accepted drafts and each one's host hits:", *counts)

    assert all(soak.outcomes[each] for each in ("answered", "refused", "left", "overload"))
    assert all(counts)
    # Every block, and every place in the queue, is free again.
    filling = {"prompt": [5] * (CONTEXT - 1), "max_tokens": 1, "n": QUEUE}
    assert generator.call(COMPLETIONS, filling)[0] == 200
    for halfway, last in zip(memory[NUM_WAVES // 2 - 1], memory[-1], strict=True):
        assert last - halfway < MAX_GROWTH_MIB


def test_every_route_survives_requests_made_from_its_schema(busy):
    """None gets a 5xx or a broken stream, or harms an engine."""
    paths = [*busy.adapters.values()]
    fuzzer = Fuzzer(busy.generator, seed=0, lora_path=paths)
    assert list(fuzzer.faults(NUM_ROUNDS)) == []
    for path in (COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"):
        assert min(fuzzer.statuses[path][status] for status in (200, 400)) >= 10
        assert any(body.get("model") for body in fuzzer.accepted[path])
        assert path == COMPLETIONS or "base64" in str(fuzzer.accepted[path])
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/sleep", "/pause"):
        assert fuzzer.statuses[path][200] and fuzzer.statuses[path][400]

    fuzzer = Fuzzer(busy.embedder, seed=0, model=[None], queries=["a"], documents=[["a", "b"]])
    assert list(fuzzer.faults(NUM_ROUNDS, POOLING_PATHS)) == []
    for path in {*POOLING_PATHS} - {"/classify"}:
        assert min(fuzzer.statuses[path][status] for status in (200, 400)) >= 10

    wait_for(lambda: is_idle(busy.generator) and is_idle(busy.embedder))
    assert Soak(busy, seed=1).check_answers() == {"answered"}
