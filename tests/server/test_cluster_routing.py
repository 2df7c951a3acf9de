"""The parts of `octavo cluster` that need no Ray."""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest

from octavo.dispatch.placement import MAX_KEYS, Placement
from octavo.errors import StartupError
from octavo_server.cli import main, parse_args
from octavo_server.cluster import batches, serve_check
from octavo_server.cluster.flags import read_args, read_mapping
from octavo_server.cluster.local_ray import start_local_ray
from octavo_server.cluster.pace import Pace
from octavo_server.cluster.prefixes import prefix_keys


def text(seed, size=2000):
    return random.Random(seed).randbytes(size // 2).hex()


def chat_keys(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return prefix_keys(json.dumps({**fields, "messages": messages}).encode())


def place(placement, keys, **loads):
    best = placement.rank(keys, loads)[0]
    placement.record(keys, best)
    return best


def test_a_later_turn_has_the_keys_of_the_earlier_whatever_its_settings():
    first, second = chat_keys(text(1), seed=1), chat_keys(text(1), text(2), stream=True)
    assert len(first) == 7
    assert second[:7] == first
    assert len(second) == 15


@pytest.mark.parametrize("field", ["cache_salt", "tools", "system", "instructions"])
def test_what_precedes_the_messages_changes_every_key(field):
    assert not set(chat_keys(text(1), **{field: "a"})) & set(chat_keys(text(1), **{field: "b"}))


@pytest.mark.parametrize("body", [{"prompt": list(range(1000))}, {"input": text(1)}])
def test_other_protocols_have_keys(body):
    assert prefix_keys(json.dumps(body).encode())


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"prompt": "', b"\xff", b'{"prompt":' + b"[" * 10**5]
)
def test_a_bad_body_has_no_keys(body):
    assert prefix_keys(body) == []


def test_a_huge_prompt_has_few_keys():
    assert 300 < len(chat_keys("a" * 15_000_000)) <= 340


def test_conversations_spread_over_idle_replicas_and_stay_there():
    placement, system = Placement(), text("system", 20_000)
    for replica in "abc":
        placement.record(chat_keys(system, text(replica)), replica)
    homes = [place(placement, chat_keys(system, text(n)), a=0, b=0, c=0) for n in range(30)]
    assert Counter(homes) == {"a": 10, "b": 10, "c": 10}
    for n in random.Random(0).sample(range(30), 30):
        loads = {"a": 0, "b": 0, "c": 0, homes[n]: 2}
        assert place(placement, chat_keys(system, text(n), text(-1, 300)), **loads) == homes[n]


@pytest.mark.parametrize(
    ("holder", "other", "expected"),
    [(3, 0, "holder"), (5, 0, "other"), (150, 100, "holder"), (160, 100, "other")],
)
def test_a_prefix_yields_to_load(holder, other, expected):
    placement = Placement()
    placement.record(chat_keys(text(1)), "holder")
    assert place(placement, chat_keys(text(1)), holder=holder, other=other) == expected


def test_a_small_part_of_a_prompt_is_not_worth_a_wait():
    placement = Placement()
    placement.record(chat_keys(text(1, 600)), "a")
    keys = chat_keys(text(1, 600), text(2, 10_000))
    assert placement.rank(keys, {"a": 0, "b": 0}) == ["a", "b"]
    assert placement.rank(keys, {"a": 1, "b": 0}) == ["b", "a"]


def test_a_burst_with_one_prefix_reaches_every_replica():
    placement, loads = Placement(), dict.fromkeys("abcd", 0)
    for n in range(200):
        loads[place(placement, chat_keys(text("shared"), text(n, 300)), **loads)] += 1
    assert max(loads.values()) - min(loads.values()) <= 1


def test_old_prompts_and_lost_replicas_are_forgotten():
    placement, old, kept = Placement(), chat_keys(text(1)), chat_keys(text(2))
    placement.record(old, "a")
    for half in range(2):
        placement.record(kept, "a")
        placement.record([b"%d %d" % (half, n) for n in range(MAX_KEYS // 2)], "a")
    assert placement.rank(old, {"a": 1, "b": 0})[0] == "b"
    assert placement.rank(kept, {"a": 1, "b": 0})[0] == "a"
    placement.rank(kept, {"b": 0})
    assert placement.rank(kept, {"a": 1, "b": 0})[0] == "b"


@pytest.mark.parametrize("change", ["none", "version", "node", "replica", "module"])
def test_a_ray_that_cannot_be_kept_private_is_not_started(monkeypatch, change):
    started = []

    def init(**_):
        node.Node().start_api_server(include_dashboard=False)
        started.append("ray")
        return SimpleNamespace(address_info={"gcs_address": "127.0.0.1:1"})

    methods = {"start_api_server": lambda *_, **__: started.append("dashboard")}
    node = SimpleNamespace(Node=type("Node", (), {} if change == "node" else methods))
    replica = SimpleNamespace(**{"moved" if change == "replica" else "add_port_to_grpc_server": id})
    for name, module in {
        "ray": SimpleNamespace(
            __version__="2.610.0" if change == "version" else "2.61.1", init=init
        ),
        "ray._private.node": node,
        "ray.serve._private.replica": None if change == "module" else replica,
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    if change == "none":
        start_local_ray(1)
        assert started == ["ray"]
    else:
        with pytest.raises(StartupError, match="cannot be kept off the network"):
            start_local_ray(1)
        assert started == []


@pytest.mark.parametrize("source", ["class Router:\n    _reserved = _router = 1\n", ""])
def test_a_serve_without_a_private_part_is_refused(monkeypatch, tmp_path, source):
    (tmp_path / "other_serve.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    parts = {("other_serve", "Router"): "_router _reserve"}
    monkeypatch.setattr(serve_check, "PRIVATE_PARTS", parts)
    ray = SimpleNamespace(init=lambda **_: None, __spec__=ModuleSpec("ray", None))
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(SystemExit, match=r"lacks Router\._reserve, .* pip install"):
        main(["cluster", "m", "--ray-address=auto"])
    del sys.modules["other_serve"]


def test_the_check_knows_every_private_name_that_the_links_use():
    source = Path(serve_check.__file__).with_name("links.py").read_text()
    used = re.findall(r"(?<!self)\.(_\w+)", source) + re.findall(r"\b(_\w+)=", source)
    assert used and set(used) <= set(" ".join(serve_check.PRIVATE_PARTS.values()).split())


def test_a_serve_config_gives_the_same_flags():
    values = {"model": "m", "num-replicas": 8, "device": "cuda", "api_key": ["a", "b"]}
    words = "cluster m --num-replicas 8 --device cuda --api-key a b"
    assert read_mapping(values) == read_args(parse_args(words.split()))


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (config := tmp_path / "a.yaml").write_text("model: m\nnum_replicas: 3\nmax-model-len: 4K\n")
    args = parse_args(["cluster", f"--config={config}", "--max-model-len=9"])
    assert (args.model_flag, args.num_replicas, args.max_model_len) == ("m", 3, 9)


def test_mistakes_are_named_before_ray_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SystemExit, match="--num-replicas must be at least 1"):
        main(["cluster", "m", "--num-replicas=0"])
    with pytest.raises(SystemExit, match="give --num-replicas in place of"):
        main(["cluster", "m", "-dp=2"])
    with pytest.raises(SystemExit, match=r"needs Ray: pip install 'ray\[serve\]~="):
        main(["cluster", "m"])


def test_the_command_line_loads_without_ray():
    check = "import sys, octavo_server.cli; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_tenants_have_no_keys_in_common():
    body = json.dumps({"prompt": text(1)}).encode()
    assert prefix_keys(body, b"a") and set(prefix_keys(body, b"a")).isdisjoint(prefix_keys(body))


def test_claude_codes_billing_line_changes_no_key():
    def keys(number):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={number};"
        return chat_keys(text(1), system=[{"type": "text", "text": line}, {"text": text(2)}])

    assert keys(1) == keys(22) != []


@pytest.mark.parametrize("pause_s", [3600, 0])
def test_headers_wait_only_so_long_for_the_first_token_and_later_ones_gather(pause_s, monkeypatch):
    monkeypatch.setattr(batches, "_HEADERS_WAIT_S", pause_s)
    start, heard = {"type": "http.response.start"}, asyncio.Event()

    def body(text, more_body=True):
        return {"type": "http.response.body", "body": text, "more_body": more_body}

    async def app(send):
        await send(start)
        await (asyncio.sleep(0.01) if pause_s else heard.wait())
        heard.clear()
        await send(body(b"a"))
        await heard.wait()
        for message in (body(b"b"), body(b"c"), body(b"", more_body=False)):
            await send(message)
            if pause_s:
                await asyncio.sleep(0.01)

    async def read():
        outgoing, sent = asyncio.Queue(), []
        running = asyncio.create_task(app(outgoing.put))
        async for batch in batches.in_batches(outgoing, running, lambda: pause_s):
            sent.append(batch)
            heard.set()
        return sent

    first = [[start, body(b"a")]] if pause_s else [[start], [body(b"a")]]
    assert asyncio.run(read()) == [*first, [body(b"bc", more_body=False)]]


def test_streams_pause_until_one_tick_which_slow_calls_put_off():
    def pause_at(time_s, num_streams=50):
        clock.now = time_s
        return pytest.approx(pace.pause_s(num_streams))

    clock = SimpleNamespace(now=0)
    pace = Pace(lambda: clock.now)
    assert [pause_at(10), pause_at(10.15), pause_at(10.1995)] == [0.2, 0.05, 0.2]
    pace.note_delay(0.005)
    assert pause_at(10.1995) == 0.2
    pace.note_delay(30)
    assert [pause_at(10.1995), pause_at(12, 1), pause_at(13, 10**4)] == [1, 0.004, 1]
