"""Every family with images gives what transformers gives, however its steps are cut."""

import io
import json
from functools import lru_cache

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo import LLM, SamplingParams
from octavo.errors import InvalidRequest
from octavo.frontend.images import prompts
from octavo.frontend.images.decoding import decode_image
from octavo.frontend.images.processing import Processor
from octavo.frontend.images.settings import read_config, read_processor_settings
from octavo.vision.encoder import Encoder
from octavo.vision.towers import TOWERS
from tiny_phi3_v import FIELDS, Phi3VOracle, save_tiny_phi3_v
from tiny_vision import FAMILIES, Oracle, placeholder_of, random_image, save_tiny_vision_model
from wide_models import CASES

A, B, C = random_image(0), random_image(1, 24, 60), random_image(2)
WORDS = "Please answer the question about numbers, letters, names and cities. "
OPTIONS = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 4, "block_size": 16}
ALL_FAMILIES = [*FAMILIES, "phi3_v"]
REAL_SECTIONS = {
    "qwen3_5": [11, 11, 10], "qwen3_5_moe": [11, 11, 10], "qwen3_vl": [24, 20, 20],
    "glm4v": [8, 12, 12], "glm4v_moe": [8, 12, 12], "hunyuan_vl": [16] * 4,
}  # fmt: skip


class Case:
    def __init__(self, family, folder, **sizes):
        if family == "phi3_v":
            self.folder = save_tiny_phi3_v(folder, **sizes)
            self.mark, self.oracle = "<|image|>", Phi3VOracle(folder)
        else:
            self.folder = save_tiny_vision_model(family, folder, **sizes)
            self.mark, self.oracle = placeholder_of(family), Oracle(family, folder)
        self.least_budget = {"gemma3": 41, "gemma4": 75}.get(family, 13)

    def start(self, **options):
        return LLM(str(self.folder), **{"num_gpu_blocks_override": 400} | OPTIONS | options)

    def check(self, llm, *requests, max_tokens=6, tolerance=1e-3, **params):
        """Each request is a text with `{0}` for the placeholder, followed by its images."""
        asked = [
            {"prompt": text.format(self.mark), "multi_modal_data": {"image": images}}
            for text, *images in requests
        ]
        banned = {self.oracle.image_token_id: -100}  # transformers would count it
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, logit_bias=banned,
            **params,
        )  # fmt: skip
        outputs = llm.generate(asked, params, use_tqdm=False)
        for prompt, (_, *images), output in zip(asked, requests, outputs, strict=True):
            answer = output.outputs[0]
            ids, expected = self.oracle.logprobs(prompt["prompt"], images, answer.token_ids)
            assert list(output.prompt_token_ids) == ids
            entries = (output.prompt_logprobs or [None])[1:] + answer.logprobs
            tokens = [*ids, *answer.token_ids][-len(entries) :]
            ours = [entry[token].logprob for entry, token in zip(entries, tokens, strict=True)]
            theirs = expected[-len(tokens) :].gather(1, torch.tensor(tokens)[:, None])[:, 0]
            assert ours == pytest.approx(theirs.tolist(), abs=tolerance)
        return outputs


class WorkerInThisProcess:
    def __init__(self, folder):
        self.folder = folder

    def process(self, source, settings, param, salt):
        return Processor(self.folder)(decode_image(source, param), settings)


@pytest.fixture(scope="module", autouse=True)
def use_real_workers():
    """A real one takes seconds to start, so only the tests of `qwen` share one."""
    real, of_folder = lru_cache(1)(prompts.Workers), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompts, "Workers", lambda at: of_folder.get(at, WorkerInThisProcess)(at))
        yield lambda folder: of_folder.update({str(folder): real})


@pytest.fixture(scope="module", params=ALL_FAMILIES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, use_real_workers):
    use_real_workers(folder := tmp_path_factory.mktemp("model"))
    return Case("qwen3_5", folder)


@pytest.fixture
def tower_runs(monkeypatch):
    runs, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *both: runs.append(both[1]) or encode(*both))
    return runs


def test_in_chunks_beside_text_and_after_prefix_hits(case, tower_runs):
    llm = case.start(max_num_batched_tokens=case.least_budget)
    mixed = [(WORDS,), ("{0}" + WORDS + "{0}?", A, B), (WORDS + "{0}{0}", B, B), ("{0}", C)]
    case.check(llm, *mixed, prompt_logprobs=0)

    turn = WORDS + "{0}" + WORDS * 3
    [first] = case.check(llm, (turn, A))
    llm._engine._executor.vision.encoder._kept.clear()
    tower_runs.clear()
    [second] = case.check(llm, (turn + "Why?", A))
    assert second.num_cached_tokens > len(first.prompt_token_ids) - 32 and not tower_runs
    [other] = case.check(llm, (turn, C))  # the same tokens, for another image of that size
    assert other.num_cached_tokens < 32


@pytest.mark.parametrize("enable_prefix_caching", [False, True])
def test_after_preemption(case, enable_prefix_caching):
    llm = case.start(enable_prefix_caching=enable_prefix_caching)
    scheduler, step, count = llm._engine._scheduler, llm._engine.step, iter(range(1000))

    def step_and_preempt():
        updates = step()
        if next(count) in (2, 7) and scheduler._running:
            scheduler._preempt(scheduler._running[-1])
        return updates

    llm._engine.step = step_and_preempt
    case.check(llm, (WORDS,), ("Hello {0}" + WORDS + "{0}", A, B), max_tokens=12)
    assert scheduler.stats().num_preemptions == 2


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_with_drafts(family, tmp_path):
    case, drafter = Case(family, tmp_path), {"method": "ngram", "prompt_lookup_min": 1}
    if family != "qwen3_5":
        drafter = {"method": "draft_model", "model": str(tmp_path)}
    drafter |= {"num_speculative_tokens": 2, "num_speculative_tokens_per_batch_size": [[1, 4, 2]]}
    llm = case.start(speculative_config=drafter, max_num_batched_tokens=case.least_budget + 9)
    case.check(llm, (WORDS,), (WORDS + "{0}" + WORDS + "{0}", A, B), max_tokens=30)
    assert llm._engine._scheduler.stats().drafts.num_drafts


def test_two_way_attention_over_many_keys_in_fp8(tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.layers.images._KEYS_AT_ONCE", 7)
    case, request = Case("gemma3", tmp_path), (WORDS + "{0}" + WORDS, A)
    case.check(case.start(), request, prompt_logprobs=0)
    case.check(case.start(kv_cache_dtype="fp8", quantization="fp8"), request, tolerance=0.3)


@pytest.mark.parametrize("lost", ["visual", "visual.blocks", "settings"])
def test_a_checkpoint_without_its_tower_serves_text(lost, tmp_path):
    case, file = Case("qwen3_5", tmp_path), tmp_path / "model.safetensors"
    text = {name: each.clone() for name, each in load_file(file).items() if lost not in name}
    file.unlink()
    save_file(text, file)
    if lost == "settings":
        (tmp_path / "preprocessor_config.json").unlink()
        (tmp_path / "processor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    case.check(llm := case.start(), (WORDS,))
    with pytest.raises(InvalidRequest, match="no supported vision tower"):
        case.check(llm, ("{0}", A))


def test_settings_as_an_editor_or_a_script_saves_them(tmp_path):
    case, file = Case("qwen3_vl", tmp_path), tmp_path / "preprocessor_config.json"
    stated = json.loads(file.read_text())
    stated["image_mean"] = [str(each) for each in stated["image_mean"]]
    stated["size"] = {name: float(each) for name, each in stated["size"].items()}
    del stated["patch_size"]  # transformers' default is not the tower's
    file.write_text(json.dumps(stated), encoding="utf-8-sig")
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    case.check(case.start(), ("Hi {0}" + WORDS, A))


@pytest.mark.parametrize(
    "bad", [{"image_mean": [float("nan"), 0, 0]}, {"image_std": 0}, {"size": {"height": "n/a"}}]
)
def test_a_setting_that_is_no_usable_number_is_named(bad, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text("{}")
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": bad}))
    with pytest.raises(ValueError, match=rf"^processor_config.json .*\.{next(iter(bad))}"):
        read_processor_settings(str(tmp_path))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "paddleocr_vl", "hunyuan_vl"])
def test_as_first_published(family, tmp_path):
    case, file = Case(family, tmp_path), tmp_path / "config.json"
    config = json.loads(file.read_text())
    del (text := config.pop("text_config"))["rope_parameters"]
    rope = dict(FAMILIES[family][1]["rope_parameters"])
    text["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    text["rope_scaling"] = rope | {"type": "mrope" if family == "qwen2_5_vl" else kind}
    if family == "paddleocr_vl":  # Its tower takes single frames, whatever this says.
        config["vision_config"] |= {"model_type": family, "temporal_patch_size": 2}
        config["auto_map"] = {"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"}
    file.write_text(json.dumps(text | config))
    stated = json.loads((file := tmp_path / "preprocessor_config.json").read_text())
    size = stated.pop("size")
    bounds = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    file.write_text(json.dumps(stated | bounds))
    case.check(case.start(), ("Hi {0}" + WORDS + "{0}", A, random_image(3, 90, 70)))


@pytest.mark.parametrize(
    ("family", "published"),
    [("paddleocr_vl", "mlp_AR.linear_1.bias"), ("hunyuan_vl", "vit.perceive.proj.2.bias")],
)
def test_under_the_names_of_transformers_modules(family, published, tmp_path):
    case, file = Case(family, tmp_path), tmp_path / "model.safetensors"
    assert published in load_file(file)
    tensors = {name: each.clone() for name, each in case.oracle.model.state_dict().items()}
    file.unlink()
    save_file(tensors, file)
    case.check(case.start(), ("Hi {0}", A))


def test_sections_that_do_not_fit_the_heads_are_named(tmp_path):
    rope = FAMILIES["glm_ocr"][1]["rope_parameters"] | {"mrope_section": [4, 4, 4]}
    config = read_config(str(save_tiny_vision_model("glm_ocr", tmp_path, rope_parameters=rope)))
    with pytest.raises(ValueError, match=r"mrope_section .* 16"):
        TOWERS["glm_ocr"](config)


def test_phi3_v_takes_numbered_placeholders_and_puts_images_first(tmp_path):
    case, params = Case("phi3_v", tmp_path), SamplingParams(max_tokens=1)
    llm, text = case.start(), "<|user|>\n<|image_1|>\n<|image_2|>\nIs\nit?<|end|>\n<|assistant|>\n"
    [plain] = case.check(llm, (text, A, B))
    parts = [{"type": "text", "text": "Is"}, {"type": "image_pil", "image_pil": A}]
    parts += [{"type": "text", "text": "it?"}, {"type": "image_pil", "image_pil": B}]
    [chat] = llm.chat([{"role": "user", "content": parts}], params)
    assert list(chat.prompt_token_ids) == list(plain.prompt_token_ids)
    parts[0]["text"] = "What is <|image_7|>?"
    assert "<|image_7|>" in llm.chat([{"role": "user", "content": parts}], params)[0].prompt
    with pytest.raises(InvalidRequest, match="numbered from 1, in order"):
        case.check(llm, ("<|image_2|><|image_1|>", A, B))


def test_phi3_v_at_its_real_tile_size(tmp_path):
    """The counts are those of Microsoft's processor."""
    tower = FIELDS["img_processor"] | {"image_dim_out": 1024, "num_img_tokens": 144}
    (file := tmp_path / "config.json").write_text(json.dumps(FIELDS | {"img_processor": tower}))
    (tmp_path / "preprocessor_config.json").write_text('{"num_crops": 4}')
    processor = Processor(str(tmp_path))
    for size, count in {(336, 336): 757, (672, 336): 457, (336, 672): 469, (300, 301): 757}.items():
        assert processor(random_image(0, *size), {})[1].count("<|image|>") == count
    file.write_text(file.read_text().replace("sub_glb", "glb_sub"))
    with pytest.raises(ValueError, match="hd_transform_order"):
        Processor(str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [*((each, "bfloat16") for each in ALL_FAMILIES), ("hunyuan_vl", "half")]
)
def test_in_16_bits_at_real_head_sizes(family, dtype, tmp_path):
    head_dim = 256 if family.startswith(("qwen3_5", "gemma")) else 128
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "head_dim": head_dim}
    sizes |= {"global_head_dim": 512} if "gemma4" in family else {}
    sizes |= {"num_experts_per_tok": 8} if "moe" in family else {}  # or rounding picks others
    if family == "phi3_v":
        sizes = CASES["phi3"].sizes | {"sliding_window": 262144}
    elif rope := FAMILIES[family][1].get("rope_parameters"):
        name = "xdrope_section" if family == "hunyuan_vl" else "mrope_section"
        sizes["rope_parameters"] = rope | {name: REAL_SECTIONS.get(family, [16, 24, 24])}
    case = Case(family, tmp_path, **{"initializer_range": 0.03} | sizes)
    llm = case.start(dtype=dtype, block_size=64, max_num_batched_tokens=96)
    requests = [(WORDS,), ("{0}" + WORDS + "{0}?", A, B), (WORDS * 4 + "{0}", C)]
    case.check(llm, *requests, tolerance=0.1, prompt_logprobs=0)
    case.check(llm, *requests, tolerance=0.1)  # from the prefix cache


@pytest.mark.hub
def test_trained_smolvlm_describes_a_drawing_as_transformers_does():
    name, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    drawing = PIL.Image.new("RGB", (400, 300), "white")
    PIL.ImageDraw.Draw(drawing).ellipse((100, 50, 300, 250), fill="red")
    question = {"type": "text", "text": "What shape and colour is this?"}
    llm = LLM(name, **OPTIONS, mm_processor_kwargs=size, num_gpu_blocks_override=64)
    [output] = llm.chat(
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": drawing}, question]}],
        SamplingParams(temperature=0, max_tokens=12, logprobs=0),
    )
    answer = output.outputs[0]
    assert "red" in answer.text.lower() and "circle" in answer.text.lower()

    processor = AutoProcessor.from_pretrained(name, **size)
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[drawing], return_tensors="pt")
    assert list(output.prompt_token_ids) == inputs["input_ids"][0].tolist()
    ids = torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(ids, pixel_values=inputs["pixel_values"]).logits[0, -len(answer.token_ids) :]
    for row, token, ours in zip(logits, answer.token_ids, answer.logprobs, strict=True):
        assert ours[token].logprob == pytest.approx(row.log_softmax(0)[token].item(), abs=1e-3)


def test_on_two_ranks(qwen):
    llm = qwen.start(tensor_parallel_size=2, device="cpu", max_num_batched_tokens=40)
    qwen.check(llm, ("Hi {0}" + WORDS, A), (WORDS,), ("{0}{0}", A, B))
    qwen.check(llm, ("Hi {0}" + WORDS + "{0}", A, C))  # The first is cached, and is not sent.


def test_chat_and_token_ids_give_the_same_prompt(qwen):
    llm, params = qwen.start(), SamplingParams(temperature=0, max_tokens=4)
    parts = [{"type": "text", "text": "Is"}, {"type": "image_pil", "image_pil": A}]
    parts += [{"type": "text", "text": " like"}, {"type": "image_pil", "image_pil": B}]
    [chat] = llm.chat([{"role": "user", "content": parts}], params)
    theirs = [part if part["type"] == "text" else {"type": "image"} for part in parts]
    text = qwen.oracle.tokenizer.apply_chat_template(
        [{"role": "user", "content": theirs}], tokenize=False, add_generation_prompt=True
    )
    expected = qwen.oracle.inputs(text, [A, B])["input_ids"][0, 1:].tolist()  # without BOS
    assert list(chat.prompt_token_ids) == expected
    ids = qwen.oracle.tokenizer.encode(text, add_special_tokens=False)
    [plain] = llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"image": [A, B]}}, params)
    assert list(plain.prompt_token_ids) == expected
    assert plain.outputs[0].token_ids == chat.outputs[0].token_ids

    parts[0]["text"] = "What does <|image_pad|> mean?"
    call = {"id": "1", "function": {"name": "write", "arguments": json.dumps({"text": qwen.mark})}}
    history = [
        {"role": "user", "content": parts[:2]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": parts[2:]},
    ]
    [quoted] = llm.chat(history, params)
    assert "like" + qwen.mark in quoted.prompt
    token = qwen.oracle.model.config.image_token_id
    assert list(quoted.prompt_token_ids).count(token) == expected.count(token)
    [small] = llm.chat(
        [{"role": "user", "content": parts}], params, mm_processor_kwargs={"max_pixels": 256}
    )
    assert list(small.prompt_token_ids).count(token) <= 2 * 256 // 8**2


def test_a_pillow_image_reaches_the_worker_as_it_looks(qwen):
    workers, size = prompts.Workers(str(qwen.folder)), (32, 32)
    clear = PIL.Image.new("RGBA", size).quantize()  # Its palette holds the transparency.
    white = PIL.Image.new("RGB", size, "white")
    assert workers.process(clear, {}, "a", None) == workers.process(white, {}, "a", None)
    A.save(file := io.BytesIO(), "PNG")
    with pytest.raises(InvalidRequest, match="cut off or damaged"):
        workers.process(PIL.Image.open(io.BytesIO(file.getvalue()[:200])), {}, "a", None)


def test_refusals(qwen):
    llm = qwen.start(limit_mm_per_prompt={"image": 2})

    def ask(text, images, params=None, **more):
        prompt = {"prompt": text.format(qwen.mark), "multi_modal_data": {"image": images}} | more
        return llm.generate(prompt, params or SamplingParams(max_tokens=1), use_tqdm=False)

    for message, arguments, more in [
        ("1 placeholders for 2 images", ("{0}", [A, B]), {}),
        ("limit-mm-per-prompt allows 2", ("{0}" * 3, [A] * 3), {}),
        (r"image\[1\]", ("{0}{0}", [A, b"no image"]), {}),
        (r"image\[0\] must be a Pillow image", ("{0}", 7), {}),
        ("does not suit", ("{0}", random_image(0, 900, 2)), {}),
        ("truncate no image", ("{0}", A, SamplingParams(truncate_prompt_tokens=5)), {}),
        ("cannot set 'patch_size'", ("{0}", A), {"mm_processor_kwargs": {"patch_size": 2}}),
        ("whole numbers", ("{0}", A), {"mm_processor_kwargs": {"min_pixels": 10**12}}),
        (
            "room for",
            ("{0}", random_image(0, 99, 99)),
            {"mm_processor_kwargs": {"max_pixels": 9999}},
        ),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            ask(*arguments, **more)
    assert ask("{0}", A)[0].outputs[0].token_ids
    llm = qwen.start(language_model_only=True)
    with pytest.raises(InvalidRequest, match=r"Could not process image.*--language-model-only"):
        ask("{0}", A)
