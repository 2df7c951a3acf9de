"""Both ends of the link between an ingress and a replica, joined without Ray."""

import asyncio
import random
import time
from types import SimpleNamespace

import pytest

from octavo_server.cluster import link as link_module
from octavo_server.cluster import outboxes
from octavo_server.cluster.client_answer import ClientAnswer
from octavo_server.cluster.link import HttpRequest, Link, ReplicaLost
from octavo_server.errors import ApiError


class Replica:
    """Its app sends a request's body back a byte at a time, and then waits if that ends in "…"."""

    def __init__(self, rng=None):
        self.rng, self.failure = rng, None
        self.submitted, self.running = [], set()
        self.outboxes = outboxes.Outboxes(self.app, lambda: 0)

    async def delay(self):
        await asyncio.sleep(self.rng.choice([0, 0, 0.001, 0.003]) if self.rng else 0)

    async def app(self, _, receive, send):
        self.running.add(body := (await receive())["body"])
        try:
            for byte in body:
                await self.delay()
                await send({"type": "http.response.body", "body": bytes([byte])})
            if body.endswith("…".encode()):
                await asyncio.Event().wait()
        finally:
            self.running.remove(body)

    async def submit(self, link, requests, _):
        await self.delay()
        if self.failure:
            raise self.failure
        self.submitted.append(len(requests))
        self.outboxes.submit(link, requests)
        await self.delay()

    async def answers(self, link):
        await self.delay()
        async for parts in self.outboxes.answers(link):
            await self.delay()
            yield parts
        await self.delay()


async def ask(link, text):
    pieces = []

    async def send(message):
        pieces.append(message["body"])

    await link.relay(HttpRequest({}, text.encode()), send)
    return b"".join(pieces).decode()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture(autouse=True)
def brief_idling(monkeypatch):
    monkeypatch.setattr(outboxes, "IDLE_S", 0.001)


def test_a_burst_shares_one_call():
    async def run():
        link = Link(replica.submit, replica.answers)
        return await asyncio.gather(*(ask(link, text) for text in texts))

    replica, texts = Replica(), [f"request {number}" for number in range(64)]
    assert asyncio.run(run()) == texts
    assert replica.submitted == [64]


@pytest.mark.parametrize("seed", range(5))
def test_requests_that_come_and_go_get_their_own_answers_and_leave_nothing(seed):
    async def client(name):
        for number in range(15):
            await replica.delay()
            stays = rng.random() < 0.6
            text = f"{name}{number}" + ("" if stays else "…")

            async def call(text=text):
                if not links or links[-1].is_closed:
                    links.append(Link(replica.submit, replica.answers))
                return await ask(links[-1], text)

            task = asyncio.create_task(call())
            if stays:
                assert await task == text
            else:
                await replica.delay()
                task.cancel()

    async def run():
        await asyncio.gather(*map(client, "ab"))
        await until(lambda: all(link.is_closed for link in links))
        assert (replica.running, replica.outboxes.num_requests) == (set(), 0)
        assert not replica.outboxes._by_link

    replica, links = Replica(rng := random.Random(seed)), []
    asyncio.run(run())


@pytest.mark.parametrize("failure", [ConnectionError, TypeError])
def test_only_a_request_that_a_lost_replica_never_had_may_be_sent_again(failure):
    async def run():
        async def call(text):
            with pytest.raises(ReplicaLost) as lost:
                await ask(link, text)
            return lost.value.can_retry

        link = Link(replica.submit, replica.answers)
        first = asyncio.ensure_future(call("a…"))
        await until(lambda: replica.running)
        replica.failure = failure
        can_retry = await asyncio.gather(first, call("b"))
        await until(lambda: not replica.running)
        return can_retry

    replica = Replica()
    assert asyncio.run(run()) == [False, failure is ConnectionError]


def test_requests_last_as_long_as_their_ingress_is_heard(monkeypatch):
    async def run():
        asking = asyncio.ensure_future(ask(Link(replica.submit, replica.answers), "a…"))
        await until(lambda: replica.running)
        for _ in range(3):
            clock.now += outboxes.SILENT_S * 0.9
            replica.submitted.clear()
            await until(lambda: replica.submitted)
        assert replica.running
        monkeypatch.setattr(replica.outboxes, "submit", lambda *_: None)
        clock.now += outboxes.SILENT_S
        with pytest.raises(ReplicaLost):
            await asking
        await until(lambda: not replica.running)
        assert not replica.outboxes._by_link

    replica, clock = Replica(), SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(outboxes, "time", clock)
    monkeypatch.setattr(link_module, "HEARTBEAT_S", 0.001)
    asyncio.run(run())


@pytest.mark.parametrize(
    ("content_type", "more_body", "gets_event"),
    [
        (b"text/event-stream; charset=utf-8", True, True),
        (b"text/event-stream; charset=utf-8", False, False),
        (b"application/json", True, False),
    ],
)
def test_only_an_open_stream_gets_an_event_for_a_lost_replica(content_type, more_body, gets_event):
    async def run():
        sent, error = asyncio.Queue(), ApiError(503, "It has stopped.")
        answer = ClientAnswer(sent.put, "/v1/completions")
        with pytest.raises(ApiError):
            await answer.fail(error)
        headers = [(b"content-type", content_type)]
        await answer.send({"type": "http.response.start", "status": 200, "headers": headers})
        await answer.send({"type": "http.response.body", "body": b"{", "more_body": more_body})
        await answer.fail(error)
        return [sent.get_nowait() for _ in range(sent.qsize())][2:]

    assert [b"It has stopped." in each["body"] for each in asyncio.run(run())] == [
        True
    ] * gets_event
