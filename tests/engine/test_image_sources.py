"""Images come from data: URLs, and otherwise only from where the operator allows."""

import asyncio
import base64
import os
import random
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from octavo.errors import InvalidRequest
from octavo.frontend.images import sources
from octavo.frontend.images.sources import Sources

PARAM = "input[0].content[1]"
CONTENT = random.Random(0).randbytes(1000)
CLOSED = Sources(None, None)
# The mock answers under both "127.0.0.1" and "localhost", and only the first is listed.
OPEN = Sources(["127.0.0.1"], None)
SPELLINGS = {
    "plain": lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
    "lines": lambda data: "data:image/jpg;base64," + base64.encodebytes(data).decode(),
    "crlf": lambda data: "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "unpadded": lambda data: "data:image;base64," + base64.b64encode(data).decode().rstrip("="),
    "url-safe": lambda data: "data:base64," + base64.urlsafe_b64encode(data).decode(),
    "escaped": lambda data: "data:image/png;base64," + quote(base64.b64encode(data), safe=""),
    "spaced": lambda data: " DATA:a/b; charset=utf-8; BASE64, " + base64.b64encode(data).decode(),
    "doubled": lambda data: "data:image/png;base64," * 2 + base64.b64encode(data).decode(),
    "percent": lambda data: "data:image/png," + quote(data),
}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["host"].partition(":")[0], self.path))
        route, _, rest = self.path[1:].partition("/")
        with suppress(OSError):  # the client has left
            if route in ("to", "loop"):
                self.answer(302, location=unquote(rest) or self.path)
            elif route in ("endless", "slow"):
                self.answer(200)
                for _ in range(2000):
                    self.wfile.write(b"a" * (2**16 if route == "endless" else 1))
                    time.sleep(0.01 * (route == "slow"))
            else:
                length = {"huge": 2**40, "cut": 2000}.get(route, len(CONTENT))
                self.answer(404 if route == "absent" else 200, **{"content-length": length})
                self.wfile.write(CONTENT)

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    for name in ("allowed/my café.png", "allowed-not/secret.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(CONTENT)
    return tmp_path / "allowed"


def refusal(reader, url):
    with pytest.raises(InvalidRequest) as raised:
        reader.read(url, PARAM)
    assert raised.value.param == PARAM
    assert PARAM in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_data_url_gives_its_bytes_wherever_it_is_sliced(spelling, monkeypatch):
    rng = random.Random(spelling)
    for _ in range(200):
        monkeypatch.setattr(sources, "_SLICE_CHARS", rng.randrange(3, 50))
        data = rng.randbytes(rng.randrange(1, 200))
        assert CLOSED.read(SPELLINGS[spelling](data), PARAM) == data


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("iVBORw0KGgo" * 999, "bare base64"),
        ("", "is not a data:"),
        ("blob:1234", "is not a data:"),
        ("data:image/png;base64", "has the form"),
        ("data:image/png;base64,b'AAAA'", ".decode()"),
        ("data:image/png;base64,{image}", "'{'"),
        ("data:image/png;base64,AAAA\ud800", "character"),
        ("data:image/png;base64,AAAAA", "cut off"),
        ("data:video/mp4;base64,AAAA", "video"),
    ],
    ids=range(9),
)
def test_a_slip_in_a_url_is_explained_briefly(url, words):
    assert words in (message := refusal(CLOSED, url))
    assert len(message) < 250


def test_every_source_has_the_limit_on_bytes(host, folder, monkeypatch):
    reader = Sources(["127.0.0.1"], str(folder))
    for url in (SPELLINGS["plain"](CONTENT), host.url, (folder / "my café.png").as_uri()):
        monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", len(CONTENT))
        assert reader.read(url, PARAM) == CONTENT
        monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", len(CONTENT) - 1)
        assert "over the limit" in refusal(reader, url)


def test_by_default_nothing_is_fetched_or_opened(host, folder):
    assert "--allowed-media-domains" in refusal(CLOSED, host.url)
    for reader in (CLOSED, Sources([], "")):
        assert "--allowed-local-media-path" in refusal(reader, f"file://{folder}/my café.png")
    assert host.asked == []


def test_a_listed_host_gets_the_url_as_it_was_signed(host):
    assert OPEN.read(f"{host.url}/a%2Fb%7E?key=x%2Fy%3D", PARAM) == CONTENT
    assert OPEN.read(f"{host.url}/my café.png", PARAM) == CONTENT
    assert [path for _, path in host.asked] == ["/a%2Fb%7E?key=x%2Fy%3D", "/my%20caf%C3%A9.png"]
    reader = Sources(["LocalHost"], None)
    assert reader.read(f"HTTP://LOCALHOST:{host.server_port}", PARAM) == CONTENT


def test_fetching_works_under_a_running_loop(host):
    async def in_a_notebook():
        return OPEN.read(host.url, PARAM)

    assert asyncio.run(in_a_notebook()) == CONTENT


def test_each_redirect_is_checked(host, folder):
    def to(url):
        return f"{host.url}/to/{quote(url, safe='')}"

    assert OPEN.read(to(to("/image")), PARAM) == CONTENT
    for scheme in ("http:", ""):
        elsewhere = f"{scheme}//localhost:{host.server_port}/"
        assert "--allowed-media-domains" in refusal(OPEN, to(to(elsewhere)))
    assert "not a valid http" in refusal(OPEN, to((folder / "my café.png").as_uri()))
    assert "more than 5 times" in refusal(OPEN, f"{host.url}/loop")
    assert {name for name, _ in host.asked} == {"127.0.0.1"}


@pytest.mark.parametrize("between", ["@", "\\@", "#@", "?@", "/@", "%40", ":a@", " @", "\t@"])
def test_no_spelling_of_a_url_reaches_an_unlisted_host(host, between):
    names = [f"{name}:{host.server_port}" for name in ("127.0.0.1", "localhost")]
    for first, second in (names, names[::-1]):
        with suppress(InvalidRequest):
            OPEN.read(f"http://{first}{between}{second}/", PARAM)
    assert {name for name, _ in host.asked} <= {"127.0.0.1"}


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("absent", "status 404"),
        ("cut", "failed"),
        ("huge", "over the limit of 1 MiB"),
        ("endless", "over the limit of 1 MiB"),
        ("slow", "more than 1 s"),
    ],
)
def test_a_host_that_fails_or_never_ends(host, monkeypatch, route, words):
    monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", 2**20)
    monkeypatch.setattr(sources, "FETCH_TIMEOUT_S", 1 if route == "slow" else 60)
    assert words in refusal(OPEN, f"{host.url}/{route}")


def test_the_environment_s_proxy_is_used(host, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", host.url)
    assert OPEN.read(f"{host.url}/a.png", PARAM) == CONTENT
    assert host.asked == [("127.0.0.1", f"{host.url}/a.png")]  # only a proxy gets a whole URL


def test_a_file_in_the_folder_under_each_of_its_names(folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    (folder / "link.png").symlink_to(path := folder / "my café.png")
    reader = Sources(None, str(tmp_path / "alias"))
    urls = [path.as_uri(), f"file://{path}", f"file:{path}", f"file://localhost{path}"]
    for url in [*urls, f"file://{tmp_path}/alias/link.png"]:
        assert reader.read(url, PARAM) == CONTENT


def test_no_way_leads_out_of_the_folder_or_tells_what_is_there(folder):
    secret = folder.with_name("allowed-not") / "secret.png"
    (folder / "link.png").symlink_to(secret)
    (folder / "door").symlink_to(secret.parent)
    ways = ["../allowed-not/secret.png", "%2e%2e/allowed-not/secret.png", "link.png", "../absent"]
    urls = [secret.as_uri(), *(f"file://{folder}/{way}" for way in [*ways, "door/secret.png"])]
    (message,) = {refusal(Sources(None, str(folder)), url) for url in urls}
    assert "--allowed-local-media-path" in message


@pytest.mark.parametrize(
    ("name", "words"),
    [("pipe", "regular"), ("", "regular"), ("absent", "No such file"), ("a%00", "not valid")],
)
def test_what_is_no_file_is_refused_without_waiting(folder, name, words):
    os.mkfifo(folder / "pipe")
    assert words in refusal(Sources(None, str(folder)), f"file://{folder}/{name}")
