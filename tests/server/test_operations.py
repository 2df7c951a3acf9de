"""Models, tokenizer routes, health, metrics, and who may call them."""

import socket
from importlib.metadata import version

from prometheus_client.parser import text_string_to_metric_families

from octavo.reports import EngineInfo
from octavo_server.metrics import Metrics, render, render_engines
from tiny_chat import CONTEXT, END, TEMPLATE

DASHBOARD_HISTOGRAMS = """time_to_first_token_seconds request_time_per_output_token_seconds
e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds
request_decode_time_seconds request_prompt_tokens request_generation_tokens
request_max_num_generation_tokens"""


def test_models(client, model_folder):
    first, second = client.models.list()
    assert (first.id, first.root, first.max_model_len) == ("tiny", str(model_folder), CONTEXT)
    assert client.models.retrieve(second.id).id == 'alias "2"'
    assert client.completions.create(model=second.id, prompt="a", max_tokens=1).model == second.id


def test_health_answers_http_1_0(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b" 200 " in connection.recv(64)
    assert server.call("/version")[1] == {"version": version("octavo")}


def test_tokenizer_routes(server, reference):
    text, messages = "Café 🙂", [{"role": "user", "content": "Hello"}]
    tokens = reference.tokenizer.encode(text)
    answer = server.call("/tokenize", {"prompt": text, "return_token_strs": True})[1]
    assert answer == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": CONTEXT,
        "token_strs": reference.tokenizer.convert_ids_to_tokens(tokens),
    }
    assert server.call("/detokenize", {"tokens": tokens[1:]})[1] == {"prompt": text}
    chat = server.call("/tokenize", {"messages": messages})[1]
    assert chat["tokens"] == reference.chat_prompt(messages)
    info = server.call("/tokenizer_info")[1]
    assert (info["eos_token"], info["chat_template"]) == (END, TEMPLATE)


def test_metrics_count_a_request(server):
    def totals():
        samples = server.samples()
        return {s.name[5:] + s.labels.get("finished_reason", ""): s.value for s in samples}

    before = totals()
    body = {"prompt": [8] * 130, "max_tokens": 5, "ignore_eos": True}
    assert [server.call("/v1/completions", body)[0] for _ in range(2)] == [200, 200]
    expected = {
        "prompt_tokens_total": 260,
        "generation_tokens_total": 10,
        "request_success_totallength": 2,
        "prefix_cache_queries_total": 260,
        "prefix_cache_hits_total": 128,
        "num_preemptions_total": 0,
        "inter_token_latency_seconds_count": 8,
        "request_generation_tokens_sum": 10,
        **{f"{name}_count": 2 for name in DASHBOARD_HISTOGRAMS.split()},
    }
    after = totals()
    assert {name: after[name] - before[name] for name in expected} == expected
    assert server.metric("cache_config_info", block_size="64", num_gpu_blocks="512") == 1
    assert server.metric("num_requests_waiting", model_name="tiny", engine="0") == 0


def test_histograms_are_cumulative_and_any_name_stays_a_label():
    name = 'a"} 1\n\\n {%s'
    metrics = Metrics(name, EngineInfo("cpu", "float32", 8, 8, 1, 16, 1))
    for length in (1, 2, 3, 10**7):
        metrics.record_longest_choice(length)
    families = {
        family.name: family for family in text_string_to_metric_families(render([metrics]).decode())
    }
    samples = families["vllm:request_max_num_generation_tokens"].samples
    assert {sample.labels["model_name"] for sample in samples} == {name}
    buckets = {float(s.labels["le"]): s.value for s in samples if "le" in s.labels}
    assert [buckets[bound] for bound in (1, 2, 5, 500_000, float("inf"))] == [1, 2, 3, 3, 4]
    assert families["vllm:generation_tokens"].type == "counter"


def test_the_page_of_several_engines_has_each_one_s_series_under_its_number():
    def read(page):
        return {f.name: f.samples for f in text_string_to_metric_families(page.decode())}

    info = EngineInfo("cpu", "float32", 8, 8, 1, 16, 1)
    engines = {number: Metrics('x} 1\n# HELP engine="0"', info) for number in (2, 0)}
    render([engines[2]])  # the next page must not repeat this one
    engines[2].record_longest_choice(7)
    engines[0].num_output_tokens = 5
    page = render_engines({number: each.collect() for number, each in engines.items()})
    first, second = read(render([engines[0]])), read(render([engines[2]]))
    assert page.count(b"\n# TYPE ") == len(first)
    assert read(page) == {
        name: [
            sample._replace(labels=sample.labels | {"engine": number})
            for number, families in (("0", first), ("2", second))
            for sample in families[name]
        ]
        for name in first
    }


def test_a_key_guards_every_route_but_the_public_ones(guarded_server):
    routes = guarded_server.call("/openapi.json", headers={})[1]["paths"]
    paths = {path.format(name="tiny") for path in routes} | {"/", "/docs", "/health/", "/unknown"}
    statuses = {path: guarded_server.call(path, headers={})[0] for path in paths}
    public = {path: status for path, status in statuses.items() if status != 401}
    assert public == dict.fromkeys(["/", "/docs", "/health", "/metrics"], 200)
