"""Who may call the server and under which path, and what clients can learn of each other."""

import asyncio
import json
import random
import string
from unittest.mock import AsyncMock, Mock

import pytest

from octavo.dispatch.threads import Threads
from octavo_server.api.app import build_app
from octavo_server.settings import Settings
from server.serving import SMALL, Server

COMPLETIONS = "/v1/completions"
BODY = {"prompt": [5], "max_tokens": 1}
LISTED = "https://app.example"
PLAYGROUND = {"x-octavo-playground": "1"}


@pytest.fixture(scope="module")
def shared(model_folder):
    """Has two keys and a listed origin, and expects a proxy."""
    flags = ["--api-key", "a", "b", f"--allowed-origins={LISTED}", "--root-path=/v1"]
    with Server(model_folder, *SMALL, *flags, key="a") as running:
        yield running.ready()
        assert "Traceback" not in running.log


def page(origin, host="127.0.0.1:8000", site=None):
    headers = {"origin": origin, "host": host, "content-type": "text/plain"}
    return headers | ({"sec-fetch-site": site} if site else {})


@pytest.mark.parametrize(
    "headers",
    [
        page("https://other.example"),
        page("https://other.example", site="cross-site") | PLAYGROUND,
        page("null"),
        page(""),
        page("http://127.0.0.1:3000"),
        page("http://localhost", "localhost:8000", "same-site"),
        page("https://other.example", "other.example"),
        # Names that their owners have pointed at this machine.
        page("http://other.example:8000", "other.example:8000"),
        page("http://localhost.other.example", "localhost.other.example", "same-origin"),
        page("http://127.0.0.1.other.example", "127.0.0.1.other.example") | PLAYGROUND,
        page("http://other.example.", "other.example.") | {"x-forwarded-proto": "https"},
    ],
    ids=str,
)
def test_a_web_page_of_another_origin_is_refused_before_anything_runs(server, headers):
    before = server.metric("prompt_tokens_total")
    for path, body in [(COMPLETIONS, BODY), ("/v1/messages", {}), ("/v1/models", None)]:
        status, answer = server.call(path, body, headers)
        assert status == 403 and "--allowed-origins" in answer["error"]["message"]
    assert server.metric("prompt_tokens_total") == before


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"content-type": "application/x-www-form-urlencoded"},
        {"content-type": "text/plain", "host": "llm.example"},
        page("http://127.0.0.1:8000"),
        page("http://localhost:9000", "localhost:9000", "same-origin"),
        page("http://[::1]:8000", "[::1]:8000"),
        page("http://192.0.2.7:8000", "192.0.2.7:8000"),
        page("http://gpu-box:8000", "gpu-box:8000"),
        page("http://gpu-box.local", "gpu-box.local"),
        # Behind proxies that replace Host, and that pass it on.
        page("https://llm.example", site="same-origin"),
        page("http://llm.example") | PLAYGROUND,
        page("http://llm.example") | {"x-forwarded-host": "llm.example"},
        page("https://llm.example", "llm.example", "same-origin"),
        page("https://llm.example", "llm.example") | {"x-forwarded-proto": "https"},
        page("http://llm.example", "llm.example") | {"via": "1.1 Caddy"},
    ],
    ids=str,
)
def test_other_clients_and_the_servers_own_pages_are_answered(server, headers):
    assert server.call(COMPLETIONS, BODY, headers)[0] == 200


def test_with_keys_a_listed_origin_and_any_name_of_the_server_are_answered(shared):
    def answer(headers):
        response = shared.send(COMPLETIONS, BODY, headers).getresponse()
        return response.status, response.getheader("access-control-allow-origin")

    key = {"x-api-key": "a"}
    assert answer(page(LISTED) | key) == (200, LISTED)
    assert answer(page(LISTED)) == (401, LISTED)
    assert answer(page(f"{LISTED}.other.example") | key) == (403, None)
    assert answer(page("http://llm.example", "llm.example") | key) == (200, None)
    assert answer(page("http://llm.example", "llm.example")) == (401, None)


@pytest.mark.parametrize(
    "path", [COMPLETIONS, "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_each_key_has_a_prefix_cache_of_its_own(shared, path):
    text = "".join(random.Random(path).choices(string.digits, k=300))
    bodies = {COMPLETIONS: {"prompt": text}, "/v1/responses": {"input": text}}
    body = bodies.get(path, {"messages": [{"role": "user", "content": text}]})
    body |= {"max_tokens": 1, "max_output_tokens": 1}

    def hits(headers, **fields):
        before = shared.metric("prefix_cache_hits_total")
        assert shared.call(path, body | fields, headers)[0] == 200
        return shared.metric("prefix_cache_hits_total") > before

    a, b = {"x-api-key": "a"}, {"x-api-key": "b"}
    assert [hits(a), hits({"authorization": "Bearer a"}), hits(b), hits(b)] == [False, True] * 2
    assert [hits(key, cache_salt="s") for key in (a, a, b)] == [False, True, False]
    assert not hits(b | {"authorization": "Bearer a"})
    assert shared.call(path, body | {"cache_salt": "s" * 1025}, a)[0] == 400


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_the_root_path_may_be_stripped_or_not(shared, prefix):
    def status(path):
        return shared.call(prefix + path, headers={})[0]

    assert shared.call(prefix + COMPLETIONS, BODY)[0] == 200
    assert [status(path) for path in ("/", "/health", "/metrics", "/version")] == [200] * 3 + [401]
    assert shared.call(f"{prefix}/v1/messages", {}, {})[1]["type"] == "error"
    assert shared.call(f"{prefix}/openapi.json")[1]["servers"] == [{"url": "/v1"}]
    assert "/v1/openapi.json" in shared.call(f"{prefix}/docs")[1]


def test_the_bare_root_path_leads_to_the_playground(shared):
    assert shared.send("/v1", headers={}).getresponse().getheader("location") == "/v1/"


def test_counting_tokens_shares_decoded_images_only_within_a_key_and_a_salt():
    """The cache shows only in timing, so this looks at the salt that the front end is given."""
    service = Mock(**{"llm.threads": Threads(), "frontend.info.max_model_len": 8})
    service.frontend.render.return_value = service.frontend.expand_images.return_value = "", []
    service.frontend.builder.need_tokenizer().encode.return_value = [5]
    app = build_app(service, Settings(api_key=["a", "b"]))

    def salt(path, key, **fields):
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields}).encode()
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        receive, send = AsyncMock(return_value={"type": "http.request", "body": body}), AsyncMock()
        asyncio.run(app(scope | {"headers": [(b"x-api-key", key)]}, receive, send))
        assert send.call_args_list[0].args[0]["status"] == 200
        return service.frontend.expand_images.call_args.args[-1]

    count = "/v1/messages/count_tokens"
    assert salt(count, b"a") == salt("/tokenize", b"a")
    assert len({salt(count, b"a"), salt(count, b"b"), salt(count, b"a", cache_salt="own")}) == 3
