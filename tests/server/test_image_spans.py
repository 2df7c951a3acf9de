"""A body's images are counted apart from its text, however it is written and split."""

import asyncio
import base64
import json
import random

import pytest

from octavo_server.api import body_limits
from octavo_server.api.image_spans import ImageSpans
from octavo_server.errors import ApiError

MIB = 2**20


def spans_of(content, rng):
    spans, place = ImageSpans(), 0
    while chunk := content[place : place + rng.choice([1, 7, 500, 3000, 10**6])]:
        spans.feed(chunk)
        place += len(chunk)
    return spans


@pytest.mark.parametrize("seed", range(40))
def test_images_are_cut_and_nothing_else_is(seed):
    rng = random.Random(seed)
    whole, expected = [], []
    for _ in range(8):
        data = base64.b64encode(b"\xff\xd8\xff" + rng.randbytes(rng.randrange(800, 3000))).decode()
        url = f"data:image/jpeg;base64,{data}"
        images = [{"url": url}, {"image_url": url}, {"data": data}]
        texts = [{"text": url}, {"text": json.dumps({"url": url})}, {"data": "[{" * 900}]
        whole.append(part := rng.choice([*images, *texts, {"url": url + '"], ['}]))
        expected.append(dict.fromkeys(part, "") if part in images else part)
    text = json.dumps(whole, indent=rng.choice([None, 2]))
    content = (text.replace("/", "\\/") if seed % 2 else text).encode()  # as PHP and Swift do
    spans = spans_of(content, rng)
    rest = spans.cut_from(bytearray(content))
    assert json.loads(rest) == expected
    assert spans.num_bytes >= len(content) - len(rest)
    if not any("]" in part.get("url", "") for part in whole):
        assert spans.num_bytes == len(content) - len(rest)


def statuses(openings, num_mebibytes, takes_images=True):
    """Of bodies that stay open together, each with the mebibytes that were read of it."""
    found, all_read = [], asyncio.Barrier(len(openings))

    async def app(scope, receive, _):
        count = 0
        try:
            while (await receive())["body"]:
                count += 1
            found.append((200, count))
        except ApiError as error:
            found.append((error.status, count))
        await all_read.wait()

    async def send(limited, opening):
        chunks = iter([opening.ljust(MIB, b"A"), *[b"A" * MIB] * (num_mebibytes - 1), b""])

        async def receive():
            return {"body": next(chunks)}

        await limited({}, receive, None)

    async def send_all():
        limited = body_limits.LimitBodies(app, takes_images)
        for _ in range(2):  # the room is given back
            found.clear()
            await asyncio.gather(*(send(limited, opening) for opening in openings))

    asyncio.run(send_all())
    return found


def test_only_images_get_the_higher_limits():
    image, text = b'{"url": "data:', b'{"text": "data:'
    assert statuses([image, text], 65) == [(413, 64), (413, 16)]
    assert statuses([image], 65, takes_images=False) == [(413, 16)]
    assert statuses([text] * 17, 16)[-2:] == [(200, 16), (503, 0)]
    assert statuses([image] * 17, 64)[-2:] == [(200, 64), (503, 0)]
    assert statuses([image] * 20 + [text], 16) == [(200, 16)] * 21
