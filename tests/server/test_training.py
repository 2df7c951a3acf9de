"""The routes for trainers, the host tier and KV events, on one real server."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import msgspec
import pytest
import zmq
from safetensors.torch import load_file, save_file

from octavo.engine_args import read_options
from octavo.errors import StartupError
from octavo.kv_cache.publisher import Publisher
from octavo.kv_events_config import KVEventsConfig
from server.serving import FAULTS, PATIENCE_S, SMALL, Server, is_readable, wait_for
from tiny_chat import Reference

ENDLESS = {"max_tokens": 900, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(model_folder, tmp_path_factory):
    return shutil.copytree(model_folder, tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    return {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}


@pytest.fixture(scope="module")
def trainers(folder, endpoints):
    events = json.dumps({"enable_kv_cache_events": True, "topic": "kv@a"} | endpoints)
    flags = ["--num-gpu-blocks-override=16", "--max-num-seqs=3", "--kv-offloading-size=0.05"]
    flags += ["--enable-sleep-mode", "--kv-events-config", events, "--served-model-name=m"]
    env = FAULTS | {"VLLM_SERVER_DEV_MODE": "1"}
    with Server(folder, *SMALL, *flags, "--api-key=k", key="k", env=env) as running:
        yield running.ready()
        assert "Traceback" not in running.log


def post(server, path):
    status, content = server.call(path, b"")
    assert status == 200, content
    return content


def complete(server, prompt):
    options = {"max_tokens": 3, "temperature": 0, "logprobs": 0}
    return server.client.completions.create(model="m", prompt=prompt, **options)


def test_the_routes_are_off_unless_asked_for_and_need_the_key(server, trainers):
    for path in ("/sleep", "/wake_up", "/pause", "/resume", "/reset_prefix_cache"):
        assert server.call(path, b"")[0] == 404
        assert trainers.call(path, b"", headers={})[0] == 401
    for path in ("/sleep?level=3", "/sleep?level=x", "/pause?mode=soon", "/wake_up?tags=all"):
        status, content = trainers.call(path, b"")
        assert status == 400 and content["error"]["param"] in path
    assert trainers.call("/collective_rpc", {"method": "save_model"})[0] == 400
    assert trainers.call("/is_sleeping")[1] == {"is_sleeping": False}
    assert "/sleep" in trainers.call("/openapi.json")[1]["paths"]


def test_a_host_hit_counts_and_does_not_outlive_a_reset(trainers):
    prompts = [[own] * 650 for own in (11, 12, 13)]
    first, *_ = [complete(trainers, prompt) for prompt in prompts]
    again = complete(trainers, prompts[0])
    assert again.usage.prompt_tokens_details.cached_tokens == 640
    assert again.choices[0].text == first.choices[0].text
    assert trainers.metric("external_prefix_cache_hits_total") == 640
    assert 0 < trainers.metric("kv_offload_load_bytes_total") < 0.05 * 2**30
    assert post(trainers, "/reset_prefix_cache") == {"success": True}
    assert trainers.metric("kv_offload_cpu_cache_usage_perc") == 0
    assert complete(trainers, prompts[1]).usage.prompt_tokens_details.cached_tokens == 0


def test_a_router_hears_the_events_and_can_have_them_replayed(trainers, endpoints):
    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as live,
        context.socket(zmq.DEALER) as past,
    ):
        for each, address in zip((live, past), endpoints.values(), strict=True):
            each.rcvtimeo, each.linger = 1000 * PATIENCE_S, 0
            each.connect(address)
        live.subscribe(b"kv@")
        wait_for(lambda: post(trainers, "/reset_prefix_cache") and live.poll(50))
        complete(trainers, prompt := [*range(3, 143)])
        heard = [live.recv_multipart()]
        while b"BlockStored" not in heard[-1][2]:
            heard.append(live.recv_multipart())
        past.send_multipart([b"", heard[0][1]])
        assert [past.recv_multipart()[1:] for _ in heard] == heard
        assert past.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
    numbers = [int.from_bytes(number) for _, number, _ in heard]
    assert numbers == [*range(numbers[0], numbers[-1] + 1)] and heard[0][0] == b"kv@a"
    assert msgspec.msgpack.decode(heard[0][2])[1][0] == {"type": "AllBlocksCleared"}
    _, (*_, stored), rank = msgspec.msgpack.decode(heard[-1][2])
    assert rank == 0 and all(0 <= each < 2**64 for each in stored.pop("block_hashes"))
    assert stored == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": prompt[:128],
        "block_size": 64,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }


def test_events_stay_on_loopback_and_each_engine_has_its_port():
    config = KVEventsConfig.read({"enable_kv_cache_events": True})
    assert config.binds and config.addresses(2) == ("tcp://127.0.0.1:5559", None)
    assert not KVEventsConfig(endpoint="tcp://router:5557").binds
    for wrong in ({"endpoint": "router"}, {"publisher": "kafka"}, {"enable": True}):
        with pytest.raises(StartupError, match="--kv-events-config"):
            read_options("model", kv_events_config=wrong)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="use"):
        replay = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        Publisher(KVEventsConfig(endpoint="ipc://*", replay_endpoint=replay), 0)


def test_the_long_form_of_the_host_tiers_size():
    sized = {"kv_connector_extra_config": {"cpu_bytes_to_use": 3 << 29}, "kv_role": "kv_both"}
    options, _ = read_options(
        "m", kv_transfer_config=sized | {"kv_connector": "OffloadingConnector"}
    )
    assert options.kv_offloading_size == 1.5
    with pytest.raises(StartupError, match="not supported"):
        read_options("m", kv_transfer_config=sized | {"kv_connector": "NixlConnector"})


@pytest.fixture
def slow_steps(trainers):
    """Otherwise a test's first answer could end before its last request arrives."""
    trainers.engine.send_signal(signal.SIGWINCH)
    yield
    trainers.engine.send_signal(signal.SIGWINCH)


def test_a_pause_ends_every_protocols_answers_and_holds_new_requests(trainers, slow_steps):
    client = trainers.client
    other = anthropic.Anthropic(base_url=trainers.url[:-3], api_key="k", max_retries=0)
    options = {"model": "m", "extra_body": ENDLESS}
    scored = options | {"extra_body": ENDLESS | {"prompt_logprobs": 1, "priority": 1}}
    requests = [
        lambda: client.chat.completions.create(messages=HELLO, n=3, **options).choices[2],
        lambda: [*client.chat.completions.create(messages=HELLO, stream=True, **options)][-1],
        lambda: client.completions.create(prompt="A b", echo=True, logprobs=1, n=2, **scored),
        lambda: client.responses.create(model="m", input="Hello").status,
        lambda: other.messages.create(model="m", messages=HELLO, max_tokens=9).stop_reason,
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = []
        for request, num_waiting in zip(requests, (0, 1, 3, 4, 5), strict=True):
            answers.append(pool.submit(request))
            wait_for(lambda n=num_waiting: num_open(trainers) == 3 + n)
        assert post(trainers, "/reset_prefix_cache") == {"success": False}
        assert post(trainers, "/pause") == {"status": "paused"}
        chat, chunk, echoed, status, stop_reason = (each.result() for each in answers)
    assert chat.message.content is not None and (status, stop_reason) == (
        "incomplete",
        "max_tokens",
    )
    assert {each.finish_reason for each in (chat, *chunk.choices, *echoed.choices)} == {"abort"}
    assert echoed.choices[1].prompt_logprobs == [None]

    held = trainers.send("/v1/completions", {"prompt": [5], "max_tokens": 1})
    assert trainers.call("/is_paused")[1] == {"is_paused": True}
    assert trainers.call("/health")[0] == 200 and not is_readable(held)
    assert post(trainers, "/resume") == {"status": "resumed"}
    assert held.getresponse().status == 200


def num_open(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def test_new_weights_come_from_the_files_after_a_deep_sleep(trainers, folder):
    complete(trainers, prompt := [*range(3, 103)])
    post(trainers, "/sleep?level=2")
    assert trainers.metric("engine_sleep_state", sleep_state="discard_all") == 1
    assert trainers.call("/health")[0] == 200
    tensors = load_file(path := folder / "model.safetensors")
    tensors = {name: x.flip(0) if "mlp.down" in name else x.clone() for name, x in tensors.items()}
    for step, words in (("/wake_up?tags=weights", "asleep"), ("/wake_up?tags=kv_cache", "lacks")):
        post(trainers, step)
        status, content = trainers.call("/v1/completions", {"prompt": prompt})
        assert status == 503 and words in content["error"]["message"]

    path.write_bytes(b"still being written")
    assert trainers.call("/collective_rpc", {"method": "reload_weights"})[0] == 400
    save_file(tensors, path)
    assert trainers.call("/collective_rpc", {"method": "reload_weights"})[0] == 200
    answer = trainers.call(
        "/v1/completions",
        {"prompt": prompt, "max_tokens": 5, "temperature": 0, "return_token_ids": True},
    )[1]
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert answer["choices"][0]["token_ids"] == Reference(folder).greedy(prompt, 5)
