"""The playground, in headless Chromium against a real server."""

import base64
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image
from playwright.sync_api import expect

from octavo.reports import EngineStats
from octavo_server.metrics import Metrics, render
from server import browsing
from server.browsing import MARKUP, exchange, finished, home
from server.serving import SMALL, Server, wait_for
from tiny_chat import CONTEXT

CHAT = "**/v1/chat/completions"
ENDLESS = {"ignore_eos": True, "max_tokens": CONTEXT - 500}
TRANSFER_FILE = """([type, name, bytes, texts]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    for (const kind of texts) data.setData(kind, "cell");
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
    return !document.activeElement.dispatchEvent(event);
}"""

pytestmark = browsing.needs_chromium
browser, page, scripted = browsing.browser, browsing.page, browsing.scripted


def steer(page, **fields):
    """Adds fields to the page's requests, since a random model does nothing when asked."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def say(page, text):
    """Returns the body that the page sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()


def image_part(colour):
    url = f"data:image/png;base64,{base64.b64encode(png(colour)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def choose(page, name, content, mime_type="image/png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add an image").click()
    chooser.value.set_files({"name": name, "mimeType": mime_type, "buffer": content})


def transfer(page, event, colour, texts=()):
    """Pastes or drops an image. Returns whether the page took it from the browser."""
    return page.evaluate(TRANSFER_FILE, [event, f"{colour}.png", [*png(colour)], [*texts]])


def test_a_conversation_shows_what_the_api_answers(page, client):
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("9")
    plain = {"guided_regex": "[a-z]{500}"}  # nothing that Markdown would change
    steer(page, **plain)
    messages = [{"role": "system", "content": "Be brief."}]
    for turn, text in enumerate(["Hello", "And\nthen?"]):
        messages.append({"role": "user", "content": text})
        assert say(page, text)["messages"] == messages
        whole = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=9, extra_body=plain
        )
        content = whole.choices[0].message.content
        assert finished(page, turn).locator(".content").text_content() == content
        messages.append({"role": "assistant", "content": content})
    expect(page.locator("footer").last).to_have_text("9 tokens · reached the token limit")
    expect(page.locator("#first-token")).to_have_text(re.compile(r"^\d+ ms$"))

    page.get_by_role("button", name="New chat").press("Enter")
    expect(page.locator("article")).to_have_count(0)
    assert say(page, "Hello")["messages"] == messages[:2]
    finished(page)


def test_reasoning_stands_apart_and_markup_stays_text(page):
    steer(page, thinking_token_budget=4, guided_choice=[MARKUP], max_tokens=200)
    page.get_by_label("Thinking").select_option("on")
    say(page, MARKUP)
    answer = finished(page)
    assert answer.locator(".content").text_content() == MARKUP
    assert page.locator(".question").text_content() == MARKUP
    expect(answer.locator("details .reasoning")).to_be_visible()
    expect(page.locator("#transcript :is(img, b)")).to_have_count(0)


def test_the_policy_forbids_markup_from_strings(page):
    attempt = "() => { try { document.body.innerHTML = 'x' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"


@pytest.mark.parametrize("by_key", [False, True])
def test_the_load_is_live_and_stopping_aborts(page, server, by_key):
    aborted = server.metric("request_success_total", finished_reason="abort")
    steer(page, **ENDLESS)
    say(page, "Hello")
    expect(page.locator("#batch")).to_have_text("1")
    expect(page.locator("#kv")).to_have_text(re.compile(r"[1-9].*%"))
    expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d$"))
    if by_key:
        page.keyboard.press("Escape")
    else:
        page.get_by_role("button", name="Stop").click()
    expect(finished(page).locator("footer")).to_contain_text("stopped")
    expect(page.locator("#batch")).to_have_text("0")
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 1


def test_the_load_is_that_of_all_engines(page):
    info = SimpleNamespace(max_drafts=0, block_size=64, num_blocks=10)
    engines = [Metrics("tiny", info, rank) for rank in range(2)]
    engines[0].record_step(EngineStats(num_running=3, num_waiting=1, kv_usage=0.1))
    engines[1].record_step(EngineStats(num_running=4, num_waiting=5, kv_usage=0.6))
    page.route("**/metrics", lambda route: route.fulfill(body=render(engines)))
    expect(page.locator("#waiting")).to_have_text(re.compile("[1-9]"))
    shown = page.locator("#batch, #waiting, #kv").all_text_contents()
    assert shown == ["7", "6 waiting", "35.0%"]


def test_a_refused_message_goes_back_to_the_box(page):
    page.get_by_label("Top p").fill("3")
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("top_p must be")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.locator("article")).to_have_count(0)


def test_images_are_pasted_dropped_or_chosen_and_stay_in_the_conversation(scripted):
    page = scripted
    assert not transfer(page, "paste", "white", texts=["text/plain", "text/html"])
    assert transfer(page, "paste", "red")
    assert transfer(page, "dragover", "green")
    assert transfer(page, "drop", "green")
    choose(page, "blue.png", png("blue"))
    expect(page.locator("#tray img")).to_have_count(3)
    page.get_by_role("button", name="Remove green.png").click()

    (first,) = exchange(page, "Which?", ["Red."])
    text = {"type": "text", "text": "Which?"}
    assert first["content"] == [image_part("red"), image_part("blue"), text]
    expect(page.locator("#tray img")).to_have_count(0)
    widths = "images => images.map((image) => image.naturalWidth)"
    assert page.locator(".question img").evaluate_all(widths) == [40, 40]

    transfer(page, "paste", "black")
    again, _, second = exchange(page, "", ["Black."])
    assert (again, second["content"]) == (first, [image_part("black")])


def test_a_refused_image_goes_back_and_spoils_no_later_turn(page):
    steer(page, max_tokens=2)
    choose(page, "red.png", png("red"))
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("image")
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_role("button", name="Remove red.png").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert say(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]
    finished(page)


def test_a_file_that_is_no_image_is_named(page):
    choose(page, "notes.pdf", b"%PDF", "application/pdf")
    expect(page.get_by_role("alert")).to_contain_text("notes.pdf is not a JPEG, PNG, WebP or GIF")
    choose(page, "broken.png", b"nothing")
    expect(page.get_by_role("alert")).to_have_text("broken.png cannot be read.")
    expect(page.locator("#tray img")).to_have_count(0)


def test_wide_code_tables_and_images_fit_a_phone(scripted):
    scripted.set_viewport_size({"width": 320, "height": 640})
    for _ in range(12):
        transfer(scripted, "paste", "red")
    expect(scripted.locator("#tray img")).to_have_count(12)
    assert scripted.evaluate("document.documentElement.scrollWidth") == 320
    exchange(scripted, "Hello", [f"```\n{'wide ' * 99}\n```\n{'|wide' * 30}\n{'|-' * 30}"])
    expect(scripted.locator("th")).to_have_count(30)
    assert scripted.locator("#transcript").evaluate("view => view.scrollWidth") == 320


def test_a_long_word_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    say(page, "octavo" * 40)
    finished(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#transcript").evaluate("view => view.scrollWidth") == 320
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_a_guarded_server_that_then_shuts_down(browser, model_folder):
    flags = [*SMALL, "--api-key=clé", "--shutdown-timeout=0"]
    with Server(model_folder, *flags) as guarded, browser.new_page() as page:
        page.goto(home(guarded.ready()))
        alert, key = page.get_by_role("alert"), page.get_by_label("API key")
        expect(alert).to_contain_text("needs an API key")
        expect(key).to_be_focused()
        key.fill("wrong")
        key.press("Enter")
        expect(alert).to_contain_text("refused this API key")
        key.fill("clé")
        key.press("Enter")
        expect(alert).to_be_hidden()

        steer(page, **ENDLESS)
        say(page, "Hello")
        expect(page.locator("#batch")).to_have_text("1")
        guarded.process.terminate()
        expect(alert).to_contain_text("shutting down")
        expect(finished(page).locator("footer")).to_contain_text("failed")
        wait_for(lambda: guarded.process.poll() is not None)
        expect(page.locator("#waiting")).to_have_text("offline")
        say(page, "Anyone?")
        expect(alert).to_contain_text("cannot be reached")


@pytest.fixture
def proxy(server):
    """The address of a site that has the server under /llm. Like nginx, it replaces Host."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = 200, [("content-type", "text/html")], b"<p>A site"
            if self.path.startswith("/llm/"):
                body = self.rfile.read(int(self.headers.get("content-length", 0))) or None
                del self.headers["host"]
                answer = server.send(self.path[4:], body, dict(self.headers)).getresponse()
                status, content = answer.status, answer.read()
                headers = [each for each in answer.getheaders() if each[0].startswith("content-")]
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://site.example:{site.server_port}"
        site.shutdown()


def test_it_works_behind_a_proxy(browser, proxy):
    with browser.new_page() as page:
        page.goto(f"{proxy}/llm/")
        expect(page.locator("#model")).to_have_text("tiny")
        steer(page, max_tokens=2)
        with page.expect_response(CHAT) as answer:
            say(page, "Hello")
        assert answer.value.status == 200


def test_other_pages_run_nothing_even_under_a_name_that_leads_to_the_server(browser, server, proxy):
    post = """url => Promise.allSettled([
        fetch(url, {method: "POST", body: '{"prompt": "a"}', mode: "no-cors"}),
        fetch(url, {method: "POST", body: '{"prompt": "a"}', headers: {"x-octavo-playground": 1}}),
    ])"""
    rebound = f"http://other.example:{server.port}"
    before = server.metric("prompt_tokens_total")
    with browser.new_page() as page:
        for address, api in [(proxy, server.url), (f"{rebound}/version", f"{rebound}/v1")]:
            page.goto(address)
            page.evaluate(post, f"{api}/completions")
        assert server.metric("prompt_tokens_total") == before
        page.goto(f"{home(server)}version")
        page.evaluate(post, f"{server.url}/completions")
        assert server.metric("prompt_tokens_total") > before
