"""Mixed traffic leaves nothing behind. `SOAK_REQUESTS=100000` makes this the long form."""

import os

import psutil

from server.serving import SMALL, Server, wait_for
from server.soaking import COMPLETIONS, CONTEXT, FLAGS, QUEUE, Soak

NUM_REQUESTS = int(os.environ.get("SOAK_REQUESTS", 800))
NUM_WAVES = max(4, NUM_REQUESTS // 1000)
MAX_GROWTH_MIB = 8  # in either process, after the first half


def test_soak(model_folder):
    with Server(model_folder, *SMALL, *FLAGS) as server:
        processes = [psutil.Process(server.ready().process.pid), server.engine]
        soak, num_files, memory = Soak(server, seed=0), processes[0].num_fds(), []

        def is_idle():
            names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
            return not any(map(server.metric, names)) and processes[0].num_fds() <= num_files

        for wave in range(NUM_WAVES):
            soak.wave(NUM_REQUESTS // NUM_WAVES, overloads=wave % 4 == 0)
            wait_for(is_idle)
            memory.append([round(each.memory_info().rss / 2**20, 1) for each in processes])
            print(soak.outcomes.total(), "requests; MiB in the front end and engine:", *memory[-1])
        print(dict(soak.outcomes), server.metric("num_preemptions_total"), "preemptions")

        assert all(soak.outcomes[each] for each in ("answered", "refused", "left", "overload"))
        assert server.metric("num_preemptions_total") > 0
        # Every place in the queue is free again.
        filling = {"prompt": [5] * (CONTEXT - 1), "max_tokens": 1, "n": QUEUE}
        assert server.call(COMPLETIONS, filling)[0] == 200
        for halfway, last in zip(memory[NUM_WAVES // 2 - 1], memory[-1], strict=True):
            assert last - halfway < MAX_GROWTH_MIB
        assert "Traceback" not in server.log
