"""Two replicas on a real local Ray. The tests share it in order: the last but one replaces its
model, and the last shuts it down."""

import importlib.util
import ipaddress
import random
import re
import signal
import string
from functools import partial

import anthropic
import numpy as np
import openai
import psutil
import pytest
from sentence_transformers import SentenceTransformer

from octavo_server.cluster.local_ray import PRIVATE
from server.serving import (
    FAULTS,
    PATIENCE_S,
    SMALL,
    Server,
    bulky,
    has_ended,
    is_readable,
    wait_for,
)
from tiny_pooling import add_modules, save_encoder, texts_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

HELLO = [{"role": "user", "content": "Hello"}]
LINGER = signal.SIGVTALRM  # holds an engine, and then lets it go on


class Cluster(Server):
    command = "cluster"

    @property
    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def engines(self):
        return [each for each in self.processes if "octavo.process.main" in words(each)]

    @property
    def ingresses(self):
        return {each for each in self.processes if ":Ingress" in " ".join(words(each))}

    def by_replica(self, name, **labels):
        return {
            sample.labels["engine"]: sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        }

    def total(self, name, **labels):
        return sum(self.by_replica(name, **labels).values())


def words(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.fixture(scope="module")
def cluster(model_folder, tmp_path_factory):
    config = tmp_path_factory.mktemp("cluster") / "config.yaml"
    config.write_text(f"model: {model_folder}\nserved-model-name: tiny\napi-key: [secret, b]\n")
    flags = [
        f"--config={config}",
        "--device=cpu",
        "--engine-timeout=10",
        "--root-path=/llm",
        *SMALL,
    ]
    with Cluster(*flags, key="secret", env=FAULTS) as running:
        yield running.ready()


def test_ray_stays_on_this_machine(cluster):
    connections = [each for process in cluster.processes for each in process.net_connections()]
    hosts = {address.ip for each in connections for address in (each.laddr, each.raddr) if address}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert not any(w.endswith("dashboard.py") for each in cluster.processes for w in words(each))


def test_the_api_is_the_one_of_a_single_server(cluster, server):
    def answer(target, path, body):
        headers = {"authorization": "Bearer secret", "x-request-id": "same"}
        status, content = target.call(path, body, headers)
        return status, re.sub(r"\b\d{10}\b", "TIME", str(content))

    greedy = {"model": "tiny", "temperature": 0, "max_tokens": 5}
    for path, body in [
        ("/v1/completions", {**greedy, "prompt": "Hello", "n": 2}),
        ("/v1/chat/completions", {**greedy, "messages": HELLO, "stream": True}),
        ("/v1/messages?beta=true", {**greedy, "messages": HELLO, "stream": True}),
        ("/v1/messages", {"model": "other", "messages": HELLO, "max_tokens": 1}),
        ("/v1/responses", {"input": 5}),
        ("/v1/completions", b"{"),
        ("/tokenize", {"prompt": "a " * 100_000}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/completions", None),
        *((path, None) for path in ("/", "/health", "/version", "/missing")),
    ]:
        assert answer(cluster, path, body) == answer(server, path, body), path


def test_an_answer_of_several_chunks_arrives_whole(cluster):
    status, answer = cluster.call("/v1/completions", bulky(3))
    assert (status, [len(each["prompt_logprobs"]) for each in answer["choices"]]) == (
        200,
        [590] * 3,
    )


def test_the_ingress_guards(cluster):
    status, body = cluster.call("/v1/messages", {}, {"x-api-key": "wrong"})
    assert (status, body["error"]["type"]) == (401, "authentication_error")
    status, body = cluster.call("/v1/completions", b" " * (16 * 2**20 + 1))
    assert (status, body["error"]["code"]) == (413, 413)
    key = {"x-api-key": "secret"}
    assert cluster.call("/version", None, key | {"origin": "https://other.example"})[0] == 403
    own_page = {"origin": "http://llm.example", "host": "llm.example"}
    assert cluster.call("/version", None, key | own_page)[0] == 200


def test_a_root_path_and_an_offer_to_upgrade(cluster):
    assert cluster.call("/llm/health", headers={})[0] == 200
    assert cluster.call("/llm/openapi.json")[1]["servers"] == [{"url": "/llm"}]
    headers = {"x-api-key": "secret", "connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    assert cluster.call("/llm/v1/completions", {"prompt": [5], "max_tokens": 1}, headers)[0] == 200


def test_conversations_spread_out_and_return_to_their_caches(cluster):
    rng, ask = random.Random(0), partial(cluster.client.chat.completions.create, model="tiny")
    chats = [
        [{"role": "user", "content": "".join(rng.choices(string.digits, k=600))}] for _ in range(12)
    ]
    for chat in chats:
        assert ask(messages=chat, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
    for chat in rng.sample(chats, len(chats)):
        usage = ask(
            messages=[*chat, {"role": "assistant", "content": "Hm"}, *HELLO], max_tokens=1
        ).usage
        assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens / 2
    assert [hits > 0 for hits in cluster.by_replica("prefix_cache_hits_total").values()] == [
        True
    ] * 2


def test_keys_share_no_cache_on_any_replica(cluster):
    def cached(key):
        body = {"prompt": [11] * 300, "max_tokens": 1}
        usage = cluster.call("/v1/completions", body, {"x-api-key": key})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("secret"), cached("secret")] == [0, 256]
    cluster.call("/v1/completions", {"prompt": [5], "max_tokens": 1})  # the other replica's turn
    assert [cached("b"), cached("b")] == [0, 256]


def test_health_fails_when_every_engine_is_past_its_timeout(cluster):
    for engine in cluster.engines:
        engine.send_signal(signal.SIGPROF)
    wait_for(lambda: cluster.call("/health")[0] == 503)
    for engine in cluster.engines:
        engine.send_signal(signal.SIGPROF)
        wait_for(lambda: cluster.call("/health")[0] == 200)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_dropped_in_the_engine(cluster, stream):
    aborted = partial(cluster.total, "request_success_total", finished_reason="abort")
    before = aborted()
    body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    connection = cluster.send("/v1/completions", body)
    wait_for(lambda: cluster.total("num_requests_running") == 1)
    connection.close()
    wait_for(lambda: cluster.total("num_requests_running") == 0)
    assert aborted() == before + 1


def test_a_dead_replica_fails_only_its_own_streams_and_comes_back(cluster):
    claude = anthropic.Anthropic(base_url=cluster.url[:-3], api_key="secret", max_retries=0)
    protocols = [
        partial(cluster.client.chat.completions.create, messages=HELLO, max_tokens=4),
        partial(cluster.client.responses.create, input="Hello", max_output_tokens=16),
        partial(claude.messages.create, messages=HELLO, max_tokens=4),
    ]
    victim, survivor = cluster.engines
    victim.suspend()
    survivor.suspend()
    pairs = [[create(model="tiny", stream=True) for _ in range(2)] for create in protocols]
    victim.parent().kill()
    survivor.resume()

    def outcome(stream):
        try:
            return "finished" if list(stream) else "empty"
        except (openai.APIError, anthropic.APIError) as error:
            return "failed" if "replica that had this request" in str(error) else error

    assert [set(map(outcome, pair)) for pair in pairs] == [{"failed", "finished"}] * 3
    assert cluster.call("/health")[0] == 200
    for _ in range(4):
        assert cluster.call("/v1/completions", {"prompt": [5], "max_tokens": 1})[0] == 200
    wait_for(lambda: has_ended(victim))

    wait_for(lambda: len(cluster.by_replica("generation_tokens_total")) == 2)
    for _ in range(2):
        cluster.call("/v1/completions", {"prompt": [5], "max_tokens": 1})
    assert all(cluster.by_replica("generation_tokens_total").values())


def test_deploying_again_drains_the_replicas_and_serves_an_embedding_model(cluster, tmp_path):
    add_modules(save_encoder(tmp_path), "mean_tokens")
    engines = cluster.engines
    for engine in engines:
        engine.send_signal(LINGER)
    create = partial(cluster.client.completions.create, model="tiny", prompt=[5], max_tokens=4)
    # One for each replica, since Serve may stop either first.
    streams = [create(stream=True, extra_body={"ignore_eos": True}) for _ in engines]
    first_ingress = cluster.ingresses
    address = re.search(r"Ray is at (.*)", cluster.log)[1]
    flags = ["--num-replicas=1", "--device=cpu", "--api-key=secret", "--served-model-name=tiny"]
    flags += ["--max-num-queued-reqs=1200", f"--ray-address={address}"]
    with Cluster(tmp_path, *SMALL, *flags, env=PRIVATE) as deploying:
        # Serve begins to stop a replica as it starts the new ingress.
        wait_for(lambda: cluster.ingresses - first_ingress or deploying.process.poll() is not None)
        for engine in engines:
            engine.send_signal(LINGER)
        assert [list(each)[-1].choices[0].finish_reason for each in streams] == ["length"] * 2
        texts = texts_of(3, 20, 8)
        expected = SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
        assert deploying.process.wait(PATIENCE_S) == 0, deploying.log
    wait_for(lambda: all(map(has_ended, engines)))

    answer = cluster.client.embeddings.create(model="tiny", input=texts * 400)
    rows = [each.embedding for each in answer.data]
    np.testing.assert_allclose(rows, np.tile(expected, (400, 1)), atol=1e-4)
    body = {"query": texts[1], "documents": texts}
    assert cluster.call("/v2/rerank", body)[1]["results"][0]["index"] == 1
    assert cluster.call("/v2/rerank", body, headers={})[0] == 401


def test_a_signal_lets_open_requests_finish_and_leaves_no_process(cluster):
    processes, (engine,) = cluster.processes, cluster.engines
    engine.send_signal(LINGER)
    # The queue has room for only one of these. So when one is refused, the other is open.
    both = [cluster.send("/v1/embeddings", {"input": ["a"] * 700}) for _ in range(2)]
    (refused,) = wait_for(lambda: list(filter(is_readable, both)))
    both.remove(refused)
    assert "queue is full" in cluster.read(refused.getresponse())["error"]["message"]
    cluster.process.terminate()
    wait_for(lambda: cluster.call("/health")[0] == 503)
    assert cluster.call("/v1/embeddings", {"input": "a"})[0] == 503
    engine.send_signal(LINGER)
    assert len(cluster.read(both[0].getresponse())["data"]) == 700
    assert cluster.process.wait(60) == 0
    wait_for(lambda: all(map(has_ended, processes)))
