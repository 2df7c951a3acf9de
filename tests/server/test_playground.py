"""The playground, in headless Chromium against a real server."""

import base64
import io
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from server.serving import PATIENCE_S, SMALL, Server, wait_for
from tiny_chat import CONTEXT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>é</b> &amp;"
ENDLESS = {"ignore_eos": True, "max_tokens": CONTEXT - 500}
NAMES = ["--host-resolver-rules=MAP *.example 127.0.0.1", "--no-proxy-server"]

# Lets a test play the model: `stream(pieces)` sends one event for each, and `end()` closes.
SCRIPTED_MODEL = """() => {
    const realFetch = fetch;
    let body;
    const send = (data) => body.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
    const usage = { completion_tokens: 1 };
    window.requests = [];
    window.fetch = async (path, options) => {
        if (!path.includes("chat")) return realFetch(path, options);
        requests.push(JSON.parse(options.body));
        return new Response(new ReadableStream({ start: (controller) => (body = controller) }));
    };
    window.stream = (pieces) => pieces.forEach(
        (content) => send(JSON.stringify({ choices: [{ delta: { content } }], usage })));
    window.end = () => send("[DONE]");
}"""
# The answer as HTML, without the spans that hold its lines, and with only what tests care about.
OUTLINE = """(root) => root.innerHTML
    .replace(/<\\/?span[^>]*>| (title|target|rel|dir)="[^"]*"| class=""/g, "")"""
TRANSFER_FILE = """([type, name, bytes, texts]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    for (const kind of texts) data.setData(kind, "cell");
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
    return !document.activeElement.dispatchEvent(event);
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=NAMES)


@pytest.fixture
def page(browser, server):
    """Fails the test if the page throws, breaks its own policy or asks another origin."""
    origin, faults = home(server), []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent))
        page.goto(origin)
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
    assert faults == []


def home(server):
    return server.url.removesuffix("v1")


def steer(page, **fields):
    """Adds fields to the page's requests, since a random model does nothing when asked."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def say(page, text):
    """Returns the body that the page sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def finished(page, index=0):
    answer = page.locator(".answer").nth(index)
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


@pytest.fixture
def scripted(page):
    page.evaluate(SCRIPTED_MODEL)
    return page


def begin(page, text, pieces):
    """Asks the scripted model, which starts its answer. Returns the messages that it got."""
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.evaluate("pieces => stream(pieces)", list(pieces))
    return page.evaluate("requests.at(-1).messages")


def exchange(page, text, pieces):
    messages = begin(page, text, pieces)
    page.evaluate("end()")
    finished(page, -1)
    return messages


def shown(page, pieces):
    exchange(page, "Hello", pieces)
    return page.locator(".content").last.evaluate(OUTLINE)


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()


def image_part(colour):
    url = f"data:image/png;base64,{base64.b64encode(picture(colour)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def choose(page, name, content, mime_type="image/png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add a picture").click()
    chooser.value.set_files({"name": name, "mimeType": mime_type, "buffer": content})


def transfer(page, event, colour, texts=()):
    """Pastes or drops a picture. Returns whether the page took it from the browser."""
    return page.evaluate(TRANSFER_FILE, [event, f"{colour}.png", [*picture(colour)], [*texts]])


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


def test_a_refused_message_goes_back_to_the_box(page):
    page.get_by_label("Top p").fill("3")
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("top_p must be")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.locator("article")).to_have_count(0)


def test_pictures_are_pasted_dropped_or_chosen_and_stay_in_the_conversation(scripted):
    page = scripted
    assert not transfer(page, "paste", "white", texts=["text/plain", "text/html"])
    assert transfer(page, "paste", "red")
    assert transfer(page, "dragover", "green")
    assert transfer(page, "drop", "green")
    choose(page, "blue.png", picture("blue"))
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


def test_a_refused_picture_goes_back_and_spoils_no_later_turn(page):
    steer(page, max_tokens=2)
    choose(page, "red.png", picture("red"))
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("image")
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_role("button", name="Remove red.png").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert say(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]
    finished(page)


def test_a_file_that_is_no_picture_is_named(page):
    choose(page, "notes.pdf", b"%PDF", "application/pdf")
    expect(page.get_by_role("alert")).to_contain_text("notes.pdf is not a JPEG, PNG, WebP or GIF")
    choose(page, "broken.png", b"nothing")
    expect(page.get_by_role("alert")).to_have_text("broken.png cannot be read.")
    expect(page.locator("#tray img")).to_have_count(0)


MARKDOWN = {
    "# A\r\nb\nc\n\n### *d*\n---": "<h2>A</h2><p>b\nc</p><h4><em>d</em></h4><hr>",
    "**a *b*** ~~c~~ _d_": "<p><strong>a <em>b</em></strong> <del>c</del> <em>d</em></p>",
    "***a*** **b:**c": "<p><em><strong>a</strong></em> <strong>b:</strong>c</p>",
    "`*a*` `` ` `` \\*b\\*": "<p><code>*a*</code> <code>`</code> *b*</p>",
    "a_b_c 2*3*4 x * y \\(z\\) **a `b [c](": "<p>a_b_c 2*3*4 x * y \\(z\\) **a `b [c](</p>",
    "3. a\n  - b\n\n4. c\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "````md\n```\n\n\t# *a*\n````\nb": (
        '<pre data-language="md"><code>```\n\n\t# *a*</code></pre><p>b</p>'
    ),
    "- a\n  ```\n   b\n  ```": "<ul><li><p>a</p><pre><code> b</code></pre></li></ul>",
    "```\nnever closed": "<pre><code>never closed</code></pre>",
    "a\n| b | c |\n|---|--:|\n| `\\|` | d<br>e |\nf": (
        '<p>a</p><table><thead><tr><th>b</th><th class="right">c</th></tr></thead>'
        '<tbody><tr><td><code>|</code></td><td class="right">d\ne</td></tr></tbody></table><p>f</p>'
    ),
    '[*a*](https://a.example/(b) "c") (http://b.example/c_d_).': (
        '<p><a href="https://a.example/(b)"><em>a</em></a> '
        '(<a href="http://b.example/c_d">http://b.example/c_d</a>_).</p>'
    ),
}


def test_markdown_is_the_same_whole_and_letter_by_letter(scripted):
    for text, html in MARKDOWN.items():
        assert shown(scripted, [text]) == html
        assert shown(scripted, text) == html
    assert exchange(scripted, "And?", ["No."])[-2] == {"role": "assistant", "content": text}


def test_half_finished_markdown_is_readable(scripted):
    steps = [
        ("a **b", "<p>a <strong>b</strong></p>"),
        ("** `c", "<p>a <strong>b</strong> <code>c</code></p>"),
        ("`\n```\nd\n``", "<p>a <strong>b</strong> <code>c</code></p><pre><code>d</code></pre>"),
    ]
    begin(scripted, "Hello", [])
    for text, html in steps:
        scripted.evaluate("pieces => stream(pieces)", list(text))
        wait_for(lambda html=html: scripted.locator(".content").evaluate(OUTLINE) == html)
    expect(scripted.locator(".answer")).to_have_attribute("aria-busy", "true")


def test_the_first_letter_sets_the_direction(scripted):
    for text, direction in [("1. שלום a", "rtl"), ("1. a שלום", "ltr")]:
        exchange(scripted, "Hello", text)
        expect(scripted.locator(".content").last).to_have_css("direction", direction)


def test_an_answer_runs_and_loads_nothing(scripted):
    inert = ["[a](javascript:alert(1))", "[a](JaVaScRiPt:a)", "[a](\x01javascript:a)"]
    inert += ["[a](data:text/html,a)", "[a](/metrics)", "![a](data:image/png,a)", MARKUP]
    for text in inert:
        exchange(scripted, "Hello", text)
        assert scripted.locator(".content").last.text_content() == text
    expect(scripted.locator(".content :not(p, span)")).to_have_count(0)

    html = shown(scripted, "![a](http://a.example/b.png)")
    assert html == '<p><a href="http://a.example/b.png">a</a></p>'
    expect(scripted.get_by_role("link")).to_have_attribute("rel", "noreferrer")


@pytest.mark.parametrize("unit", ["*a* ", "- *a*\n", "*a* b\n", "a|b\n-|-\n"])
def test_streaming_draws_a_bounded_number_of_elements_for_each_piece(scripted, unit):
    scripted.evaluate("""() => {
        const create = document.createElement.bind(document);
        window.numCreated = 0;
        document.createElement = (tag) => (numCreated++, create(tag));
    }""")
    counts = []
    for num_pieces in (1000, 4000):
        exchange(scripted, "Hello", [unit] * num_pieces)
        counts.append(scripted.evaluate("numCreated") - sum(counts))
    assert counts[1] < 4.5 * counts[0]


def test_runaway_marks_nest_only_so_deep(scripted):
    units = ["> ", "- ", "*a ", "[", "[a](", "` `` ", "http://(", "\\"]
    lines = [unit * 5000 + "b* " * 5000 for unit in units]
    exchange(scripted, "Hello", ["\n\n".join([*lines, "The end."])])
    expect(scripted.locator(".content > p").last).to_have_text("The end.")
    depth = "function depth(node) { return 1 + Math.max(0, ...[...node.children].map(depth)) }"
    assert scripted.locator(".content").evaluate(depth) < 64


def test_wide_code_tables_and_pictures_fit_a_phone(scripted):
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
