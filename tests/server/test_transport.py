"""Requests as unusual clients send them: answered, or refused with the true cause."""

import gzip
import json
import shutil
import socket
import subprocess
import zlib
from http.client import HTTPResponse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_server.api.unreadable import check_is_plain, explain_syntax
from octavo_server.errors import ApiError
from server.serving import PATIENCE_S

TEXT = '{"prompt": "Café"}'
BODY = TEXT.encode()
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
JAVA = """
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] arguments) throws Exception {
        var text = HttpRequest.BodyPublishers.ofString("{\\"prompt\\": \\"Caf\\u00e9\\"}");
        var chunked = HttpRequest.BodyPublishers.fromPublisher(text);
        var client = HttpClient.newHttpClient();
        for (var body : java.util.List.of(text, chunked, text)) {
            var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield connection


@pytest.fixture(scope="module")
def tokens(server):
    return server.call("/tokenize", BODY)[1]


def post(headers, body):
    return b"POST /tokenize HTTP/1.1\r\nHost: a\r\n%b\r\n%b" % (headers, body)


def sized(body):
    return b"Content-Length: %d\r\n" % len(body)


def receive(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


@pytest.mark.parametrize(
    "request_",
    [
        post(H2C + sized(BODY), BODY),
        post(H2C + b"Transfer-Encoding: chunked\r\n", b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)),
        post(H2C + b"Expect: 100-continue\r\n" + sized(BODY), BODY),
        post(H2C + sized(BODY + b" " * 300_000), BODY + b" " * 300_000),
        post(b"Connection: upgrade\r\nUpgrade: websocket\r\n" + sized(BODY), BODY),
    ],
    ids=["sized", "chunked", "expecting", "large", "websocket"],
)
def test_an_offer_to_upgrade_is_declined(server, connection, tokens, request_):
    for cut in (len(request_), 30, request_.index(b"\r\n\r\n") + 4, -3):
        connection.sendall(request_[:cut])
        server.call("/health")  # the first part has now been read
        connection.sendall(request_[cut:])
        status, answer = receive(connection)
        assert (status, json.loads(answer)) == (200, tokens)


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_client(server, tokens, tmp_path):
    (source := tmp_path / "Client.java").write_text(JAVA)
    url = f"http://127.0.0.1:{server.port}/tokenize"
    output = subprocess.check_output(["java", source, url], timeout=PATIENCE_S)
    assert [json.loads(line) for line in output.splitlines()] == [tokens] * 3


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (post(sized(BODY), BODY[:-4]), "cut short"),
        (post(sized(TEXT), BODY), "longer than its Content-Length"),
        (post(b"Content-Length: many\r\n", BODY), "Content-Length"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "not HTTP/2"),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", "CONNECT is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_is_framed_wrongly(connection, request_, words):
    connection.sendall(request_)
    connection.shutdown(socket.SHUT_WR)
    status, answer = receive(connection)
    assert status == 400 and words in answer


def test_a_byte_order_mark_and_wrong_labels_do_no_harm(server, tokens):
    labels = {"content-type": "text/plain; charset=iso-8859-1", "content-encoding": "gzip"}
    assert server.call("/tokenize", TEXT.encode("utf-8-sig"), labels) == (200, tokens)


@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (gzip.compress(BODY), {"content-encoding": "gzip"}, "compressed (Content-Encoding: gzip)"),
        (gzip.compress(b"[" * 999, 0), {}, "compressed with gzip"),
        (zlib.compress(BODY), {}, "compressed with deflate"),
        (b"\x28\xb5\x2f\xfd\x20\x02\x11\0\0{}", {}, "compressed with zstd"),
        (b"\x8b\0\x80{}\3", {"content-encoding": "br"}, "Content-Encoding: br"),
        *((TEXT.encode(f"utf-16{order}"), {}, "in UTF-16") for order in ("", "-le", "-be")),
        *((TEXT.encode(f"utf-32{order}"), {}, "in UTF-32") for order in ("", "-le", "-be")),
        (TEXT.encode("cp1252"), {}, "not UTF-8: byte 15 is 0xe9"),
        (TEXT.encode("latin-1"), {"content-type": "a/b; charset=latin1"}, "charset is latin1"),
        (b"temperature=0&prompt=a", {}, "form data"),
        (b"%7B%22prompt%22%3A%22a%22%7D=", {}, "form data"),
        (b"--x\r\nContent-Disposition: form-data\r\n\r\na\r\n--x--", {}, "multipart form data"),
        (b"", {}, "is empty"),
        (b"", {"upgrade": "h2c"}, "is empty"),
        (BODY[:-1], {}, "cut short"),
        (b"'{prompt:a}'", {}, "single quotes"),
        (json.dumps(TEXT).encode(), {}, "encoded twice"),
        (b"{'prompt': 'a'}", {}, "double quotes at line 1, column 2"),
        (b'{"prompt": "a",\n}', {}, "trailing comma"),
        (b'{"prompt": "a\nb"}', {}, "unescaped line break"),
        (b'{"prompt": "C:\\data"}', {}, "invalid \\escape"),
        (b'{"prompt": "a", "x": True}', {}, "True"),
        (b'{"prompt": "a", "x": NaN}', {}, "NaN is not a number that JSON allows"),
        (b'{"prompt": "\\ud83d"}', {}, "lone surrogate \\ud83d"),
        (b'{"prompt": "\\\\ud800 \\ud83d\\ude00\\uDE01"}', {}, "lone surrogate \\uDE01"),
        (BODY + b"\n" + BODY, {}, "more follows its first value at line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_body_is_told_the_cause(server, body, headers, words):
    status, answer = server.call("/tokenize", body, headers)
    assert status == 400 and words in answer["error"]["message"]


def test_a_body_that_a_proxy_dropped_is_not_called_empty():
    with pytest.raises(ApiError, match="Upgrade"):
        check_is_plain(bytearray(), {"upgrade": "h2c", "content-length": "20"})


SCALARS = st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, st.lists, max_leaves=5)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.dictionaries(st.text(), VALUES, max_size=3), st.booleans())
def test_a_body_that_ends_anywhere_is_called_cut_short(value, escaped):
    body = bytearray(json.dumps(value, ensure_ascii=escaped).encode())
    for end in range(1, len(body)):
        assert "cut short" in explain_syntax(body[:end], {}, ValueError())
