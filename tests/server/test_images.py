"""Images through the openai and anthropic clients, on all three APIs."""

import base64
import io
import re

import anthropic
import openai
import psutil
import pytest
from PIL import Image, ImageDraw

from server.described import Description
from server.serving import SMALL, Server, has_ended, wait_for
from server.speaking import shown_to_model
from tiny_vision import Oracle, placeholder_of, random_image, save_tiny_vision_model

FAMILY = "qwen3_vl"
APIS = ["chat", "responses", "messages"]
IMAGES = [random_image(1), random_image(2, 20, 44)]
NUM_TOKENS = 6
REFUSALS = openai.BadRequestError, anthropic.BadRequestError


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def part(api, given):
    """A text, a URL, a file's bytes or an image, as that API takes it."""
    if isinstance(given, dict):
        return given
    if isinstance(given, str) and "://" not in given:
        return {"type": "input_text" if api == "responses" else "text", "text": given}
    url = given
    if not isinstance(given, str):
        url = as_url(given if isinstance(given, bytes) else as_file(given))
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    if api == "responses":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if url is given:
        return {"type": "image", "source": {"type": "url", "url": url}}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def user(api, *given):
    return [{"role": "user", "content": [part(api, each) for each in given]}]


def after_call(api, *given):
    """A history that ends in a tool's result."""
    parts, function = [part(api, each) for each in given], {"name": "look", "arguments": "{}"}
    if api == "chat":
        calls = [{"id": "1", "type": "function", "function": function}]
        call = {"role": "assistant", "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": "1", "content": parts}
    elif api == "responses":
        call = {"type": "function_call", "call_id": "1", **function}
        result = {"type": "function_call_output", "call_id": "1", "output": parts}
    else:
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        call = {"role": "assistant", "content": [use]}
        block = {"type": "tool_result", "tool_use_id": "1", "content": parts}
        result = {"role": "user", "content": [block]}
    return [*user(api, "Look"), call, result]


def claude(server):
    return anthropic.Anthropic(base_url=server.url[:-3], api_key="none", max_retries=0).messages


def ask(server, api, history, **extra):
    """The greedy answer, and the prompt's length by its usage."""
    shared = {"model": "tiny", "extra_body": {"temperature": 0, "ignore_eos": True, **extra}}
    if api == "chat":
        create = server.client.chat.completions.create
        answer = create(messages=history, max_tokens=NUM_TOKENS, **shared)
        return answer.choices[0].message.content, answer.usage.prompt_tokens
    if api == "responses":
        create = server.client.responses.create
        answer = create(input=history, max_output_tokens=NUM_TOKENS, **shared)
        return answer.output_text, answer.usage.input_tokens
    answer = claude(server).create(messages=history, max_tokens=NUM_TOKENS, **shared)
    text = "".join(block.text for block in answer.content)
    return text, answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def refusal(server, api, history):
    with pytest.raises(REFUSALS) as raised:
        ask(server, api, history)
    return raised.value.response.json()["error"]["message"]


def place(api, index, position):
    return f"{'input' if api == 'responses' else 'messages'}[{index}].content[{position}]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_vision_model(FAMILY, tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def seeing(folder):
    flags = ["--served-model-name=tiny", "--limit-mm-per-prompt.image=4", "--enable-log-requests"]
    with Server(folder, *SMALL, *flags, f"--allowed-local-media-path={folder}") as running:
        yield running.ready()
        assert "Traceback" not in running.log


def test_chat_matches_transformers(seeing, folder):
    mark = placeholder_of(FAMILY)
    prompt = f"<|im_start|>user\nIs{mark}like{mark}<|im_end|>\n<|im_start|>assistant\n"
    messages = user("chat", "Is", IMAGES[0], "like", IMAGES[1])
    as_oracle = {"add_special_tokens": True}
    answer = seeing.client.chat.completions.create(
        model="tiny",
        messages=messages,
        max_tokens=NUM_TOKENS,
        logprobs=True,
        seed=0,
        extra_body={"return_token_ids": True, "ignore_eos": True, **as_oracle},
    )
    (choice,) = answer.choices
    ids, logprobs = Oracle(FAMILY, folder).logprobs(prompt, IMAGES, choice.token_ids)
    assert answer.prompt_token_ids == ids
    assert seeing.call("/tokenize", {"messages": messages, **as_oracle})[1]["tokens"] == ids
    expected = logprobs[range(-NUM_TOKENS, 0), choice.token_ids].tolist()
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("history", [user, after_call])
def test_the_apis_agree_with_each_other_and_with_the_counting_routes(seeing, history):
    given = "Is", IMAGES[0], "like", IMAGES[1]
    ((text, count),) = {ask(seeing, api, history(api, *given)) for api in APIS}
    assert seeing.call("/tokenize", {"messages": history("chat", *given)})[1]["count"] == count
    counted = claude(seeing).count_tokens(model="tiny", messages=history("messages", *given))
    assert counted.input_tokens == count
    others = "Is", random_image(3), "like", random_image(4, 20, 44)
    other_text, other_count = ask(seeing, "chat", history("chat", *others))
    assert other_count == count
    assert other_text != text


def test_a_stream_has_the_same_answer(seeing):
    messages = user("messages", IMAGES[0], "What is it?")
    extra = {"temperature": 0, "ignore_eos": True}
    with claude(seeing).stream(
        model="tiny", messages=messages, max_tokens=NUM_TOKENS, extra_body=extra
    ) as stream:
        assert stream.get_final_text() == ask(seeing, "messages", messages)[0]


def test_chat_takes_vllm_s_short_forms(seeing):
    url, expected = as_url(as_file(IMAGES[0])), ask(seeing, "chat", user("chat", IMAGES[0]))
    for kind in ({}, {"type": "image_url"}, {"type": "input_image"}):
        assert ask(seeing, "chat", user("chat", kind | {"image_url": url})) == expected


def test_a_request_s_settings_reach_the_processor(seeing):
    messages, small = user("chat", IMAGES[0]), {"mm_processor_kwargs": {"max_pixels": 256}}
    count = ask(seeing, "chat", messages, **small)[1]
    assert count < ask(seeing, "chat", messages)[1]
    assert seeing.call("/tokenize", {"messages": messages, **small})[1]["count"] == count


@pytest.mark.parametrize("api", APIS)
def test_a_file_in_the_allowed_folder_is_read(seeing, folder, api):
    IMAGES[0].save(path := folder / "image.webp", lossless=True)
    assert ask(seeing, api, user(api, path.as_uri())) == ask(seeing, api, user(api, IMAGES[0]))


@pytest.mark.parametrize("api", APIS)
def test_a_refusal_names_the_part_as_the_client_sent_it(seeing, folder, api):
    earlier = [*user(api, "Hi"), *user(api, "Hi again")]  # two of the APIs merge these
    bad = {
        as_file(IMAGES[0])[:900]: "cut off",
        as_file(IMAGES[0], "BMP"): "BMP",
        f"{seeing.url}/image.png": "--allowed-media-domains",
        (folder.parent / "image.png").as_uri(): "--allowed-local-media-path",
    }
    for given, words in bad.items():
        message = refusal(seeing, api, earlier + user(api, "See", given))
        assert (place(api, 2, 1) in message, words in message) == (True, True), message
    assert "--limit-mm-per-prompt" in refusal(seeing, api, user(api, *[IMAGES[0]] * 5))
    in_result = {
        "chat": "messages[2].content[1]",
        "responses": "input[2].output[1]",
        "messages": "messages[2].content[0].content[1]",
    }
    assert in_result[api] in refusal(seeing, api, after_call(api, "See", b"text"))


@pytest.mark.parametrize(
    ("api", "media"),
    [
        ("chat", {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}),
        ("chat", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        ("chat", {"type": "image_url", "image_url": {}}),
        ("responses", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        ("responses", {"type": "input_image", "file_id": "file_1"}),
        ("messages", {"type": "image", "source": {"type": "file", "file_id": "file_1"}}),
    ],
)
def test_what_no_model_reads_is_refused_once_and_is_then_a_note(seeing, api, media):
    history = user(api, "See", media)
    assert place(api, 0, 1) in refusal(seeing, api, history)
    later = [{"role": "assistant", "content": "No."}, *user(api, "Hi")]
    noted, plain = (ask(seeing, api, first + later)[1] for first in (history, user(api, "See")))
    assert noted > plain


@pytest.mark.parametrize("api", APIS)
def test_a_model_for_text_reads_a_note_for_a_tool_s_image(server, api):
    note = "[image left out: this model reads only text]"
    with_image, with_note = (after_call(api, "See", each) for each in (IMAGES[0], note))
    assert ask(server, api, with_image) == ask(server, api, with_note)
    assert place(api, 0, 1) in refusal(server, api, user(api, "See", IMAGES[0]))


def test_images_keep_their_places_in_whatever_can_hold_them():
    def order(path, body):
        return [
            each.get("param") or each["text"]
            for message in shown_to_model(path, body).messages
            if isinstance(message.get("content"), list)
            for each in message["content"]
        ]

    image = part("messages", b"a")
    source = {"type": "content", "content": [image, part("messages", "c")]}
    document = {"type": "document", "title": "b", "source": source}
    failed = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [image]}
    messages = user("messages", "a", document, "d", failed)
    assert order("/v1/messages", {"messages": messages}) == [
        *("a", "b", "messages[0].content[1].source.content[0]", "c", "d"),
        *("Error: ", "messages[0].content[3].content[0]"),
    ]
    screenshot = {"type": "computer_screenshot", "image_url": as_url(b"a")}
    items = [
        {"type": "computer_call_output", "call_id": "1", "output": screenshot},
        {"type": "image_generation_call", "id": "2", "result": "AAAA"},
        {"type": "agent_message", "content": [part("responses", each) for each in ("a", b"a")]},
    ]
    expected = ["input[0].output", "input[1].result", "a", "input[2].content[1]"]
    assert order("/v1/responses", {"input": items}) == expected


@pytest.mark.parametrize("api", APIS)
def test_a_body_has_room_for_photos_but_no_more_for_text(seeing, api):
    photo = as_file(IMAGES[0]) + bytes(8 * 2**20)  # as phones append a short film
    expected = ask(seeing, api, user(api, *[IMAGES[0]] * 3))
    assert ask(seeing, api, user(api, *[photo] * 3)) == expected
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="16 MiB"):
        ask(seeing, api, user(api, IMAGES[0], "a" * 2**24))


def test_the_log_has_a_request_s_text_and_not_its_image(seeing):
    ask(seeing, "chat", user("chat", IMAGES[0], "Words after it"))
    assert re.search("<image>.*Words after it", seeing.log)


def test_images_are_described(seeing):
    description = Description(seeing)
    schemas = description.document["components"]["schemas"]
    assert "mm_processor_kwargs" in description.body("/v1/chat/completions")["properties"]
    for name, field in (("ContentPart", "image_url"), ("Part", "image_url"), ("Image", "source")):
        assert field in schemas[name]["properties"]


def test_a_worker_awaits_the_first_image_and_ends_with_the_server(folder):
    with Server(folder, *SMALL, "--served-model-name=tiny") as running:
        children = psutil.Process(running.ready().process.pid).children
        [worker] = [each for each in children() if "images.worker" in " ".join(each.cmdline())]
        before = children()
        ask(running, "chat", user("chat", IMAGES[0]))
        assert children() == before
    wait_for(lambda: has_ended(worker))


@pytest.mark.hub
def test_trained_smolvlm_describes_a_drawing():
    drawing = Image.new("RGB", (640, 480), "lightblue")
    pen = ImageDraw.Draw(drawing)
    pen.rectangle((0, 380, 640, 480), "green")
    pen.ellipse((510, 30, 610, 130), "yellow")
    pen.rectangle((170, 220, 410, 400), "white", "black", 3)
    pen.polygon([(140, 220), (290, 90), (440, 220)], "red", "black", 3)
    pen.rectangle((265, 310, 315, 400), "brown")
    for left in (195, 340):
        pen.rectangle((left, 250, left + 45, 295), "blue")
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    messages = user("chat", as_file(drawing, "JPEG"), "What is in this picture?")
    one_tile = '--mm-processor-kwargs={"size": {"longest_edge": 512}}'
    with Server(name, "--dtype=float32", "--num-gpu-blocks-override=32", one_tile) as running:
        answer = running.ready().client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=40
        )
    text = answer.choices[0].message.content
    assert ("house" in text, "red roof" in text) == (True, True), text
