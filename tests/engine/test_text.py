"""Incremental text against the tokenizers library's decoding of whole sequences."""

import random

import pytest

from octavo import InvalidRequest, SamplingParams, StartupError
from octavo.frontend.chat import Conversation, render_chat
from octavo.frontend.output.answer import Answer
from octavo.frontend.output.detokenizer import Detokenizer
from octavo.frontend.output.stop_strings import StopStrings
from octavo.frontend.tokenizer import Tokenizer
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest, Update
from tiny_chat import END, byte_level_tokenizer, save_tokenizer, sentencepiece_tokenizer

ALPHABET = ["a", "b", "ab", " ", " a", "é", "日本", "語", "🙂", "\n", "Ж"]


def load(core, folder):
    return Tokenizer.load(Checkpoint.open(str(save_tokenizer(core, folder))))


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return load(byte_level_tokenizer(), tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load(sentencepiece_tokenizer(), tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def random_text(rng, most=12):
    return "".join(rng.choices(ALPHABET, k=rng.randint(1, most)))


def test_a_continuation_is_the_rest_of_the_text(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = "a" + random_text(rng)
        tokens = encode(tokenizer, text)
        cut = rng.randint(1, len(tokens))
        opening = tokenizer.decode(tokens[:cut])
        if "\ufffd" in opening:
            continue
        detokenizer = Detokenizer(tokenizer, tokens[:cut])
        pieces = [detokenizer.push(token) for token in tokens[cut:]]
        assert opening + "".join(pieces) == text
        assert detokenizer.flush() == ""


def test_arbitrary_tokens_decode_as_they_do_together(byte_level):
    rng = random.Random(1)
    for _ in range(300):
        tokens = rng.choices(range(512), k=20)
        detokenizer = Detokenizer(byte_level)
        text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
        assert text == byte_level.decode(tokens)


def test_a_stray_byte_loses_no_text(sentencepiece):
    stray = sentencepiece.core.token_to_id("<0xFF>")
    tokens = [*encode(sentencepiece, "a語"), stray, *encode(sentencepiece, "ab c")]
    assert "".join(map(Detokenizer(sentencepiece).push, tokens)) == "a語\ufffd ab c"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(byte_level):
    prompt = encode(byte_level, "Hello 🙂")[:-1]
    assert Detokenizer(byte_level, prompt).push(encode(byte_level, "a")[0]) == "a"


def test_token_bytes_join_up_to_the_text(tokenizer):
    rng = random.Random(2)
    for _ in range(200):
        text = "a" + random_text(rng)
        joined = b"".join(map(tokenizer.token_bytes, encode(tokenizer, text)))
        assert joined.removeprefix(b" ") == text.encode()


@pytest.mark.parametrize("keep_match", [False, True])
def test_stop_strings_do_not_depend_on_the_pieces(keep_match):
    rng = random.Random(3)
    for _ in range(3000):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        pieces = ["".join(rng.choices("abcd", k=rng.randint(0, 3))) for _ in range(8)]
        text = expected = "".join(pieces)
        for end in range(len(text) + 1):
            if ended := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end if keep_match else end - max(map(len, ended))]
                break

        finder, shown = StopStrings(stops, keep_match), ""
        for piece in pieces:
            shown += finder.push(piece)
            assert expected.startswith(shown)
            assert any(stop.startswith(finder.held) for stop in stops)
            if finder.match:
                break
        assert shown + finder.held == expected


def follow(tokenizer, text, last_reason, stop_ids=(), **options):
    request = EngineRequest(0, encode(tokenizer, "a"), 99, stop_token_ids=frozenset(stop_ids))
    answer, shown = Answer(request, SamplingParams(**options), tokenizer), ""
    tokens = encode(tokenizer, text)
    for count, token in enumerate(tokens, 1):
        shown += answer.push(Update(0, token, last_reason if count == len(tokens) else None))
        if answer.finish_reason:
            break
    return shown, answer.finish_reason, answer.stop_reason


def test_where_an_answer_ends(byte_level):
    end, mark = (byte_level.core.token_to_id(piece) for piece in (END, "!"))
    assert follow(byte_level, "x🙂y", "length", stop="🙂") == ("x", "stop", "🙂")
    assert follow(byte_level, "x EN", "length", stop="END") == ("x EN", "length", None)
    assert follow(byte_level, "qzqz", "length", stop="z", min_tokens=2) == ("qzq", "stop", "z")
    assert follow(byte_level, f"x{END}", "stop", [end]) == ("x", "stop", None)
    assert follow(byte_level, "x!", "stop", [mark], stop_token_ids=[mark]) == ("x", "stop", mark)
    assert follow(byte_level, "x!", "stop", [mark], include_stop_str_in_output=True)[0] == "x!"
    assert follow(byte_level, "{}", "stop", [end])[0] == "{}"  # ended by a grammar
    assert follow(byte_level, f"x{END}y", "length")[0] == "xy"
    assert follow(byte_level, f"x{END}y", "length", skip_special_tokens=False)[0] == f"x{END}y"


def test_a_huge_text_is_tokenized_only_at_its_end(byte_level):
    text = "Hello there, world! " * 20_000
    whole = encode(byte_level, text)
    tokens = byte_level.encode_end(text, 100, add_special_tokens=False)
    assert 100 < len(tokens) < len(whole) / 20
    assert tokens[-100:] == whole[-100:]


def test_messages_are_put_in_the_form_that_templates_expect(byte_level):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    assert render_chat(byte_level, Conversation(messages=messages), None) == (
        "<|im_start|>system\none\ntwo<|im_end|>\n"
        "<|im_start|>assistant\n[weather Oslo]<|im_end|>\n"
        "<|im_start|>assistant\n<think></think>\n"
    )


def test_templates_run_in_a_sandbox(byte_level):
    conversation = Conversation(messages=[{"role": "user", "content": "hi"}])
    with pytest.raises(InvalidRequest, match="unsafe"):
        render_chat(byte_level, conversation, "{{ messages.__class__.__mro__ }}")


def test_a_missing_or_broken_tokenizer_is_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json.*--tokenizer"):
        Tokenizer.load(Checkpoint.open(str(tmp_path)))
    (save_tokenizer(byte_level_tokenizer(), tmp_path) / "tokenizer.json").write_text('{"ver')
    with pytest.raises(StartupError, match=r"^[^\n]*tokenizer\.json cannot be read[^\n]*$"):
        Tokenizer.load(Checkpoint.open(str(tmp_path)))
