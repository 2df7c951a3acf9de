"""Images among other requests: where chunks end, and how many pixels are held."""

import asyncio
from itertools import count

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from make_believe import start
from octavo import SamplingParams
from octavo.dispatch import dispatcher
from octavo.errors import OverloadedError
from octavo.frontend.frontend import Plan
from octavo.messages import EngineRequest, Image, token_array
from octavo.workers.steps import StepDecoder, encode_step


def with_images(number, sizes, pixels=b"", max_tokens=2):
    """Each of `sizes` has the lengths of a text and of the image after it."""
    images, end = [], 0
    for text, length in sizes:
        end += text + length
        images.append(Image(b"same", pixels, (), (1, 1), [], [], [(end - length, end)]))
    return EngineRequest(number, token_array([7] * (end + 1)), max_tokens, images=images)


@settings(derandomize=True, deadline=None, max_examples=40, phases=[Phase.generate])
@given(
    sizes=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 40)), min_size=1, max_size=25)
    | st.just([(0, 1)] * 50),
    whole=st.booleans(),
)
def test_a_prompt_with_images_gets_through_steady_traffic(sizes, whole):
    engine, device = start(2000, 8, 40, caching=False, keeps_images_whole=whole)
    engine.add(spec := with_images(0, sizes))
    for step in count(1):
        assert step < 2000
        engine.add(EngineRequest(step, token_array([5]), 9))
        if any(each.request_id == 0 and each.finish_reason for each in engine.step()):
            break
        for each in device.scheduled.requests:
            if each.spec is spec:
                end = each.start + each.num_tokens
                assert sum(each.start <= image.start < end for image in spec.images) <= 16
                assert not (whole and any(image.start < end < image.end for image in spec.images))


def test_other_ranks_get_an_images_pixels_once():
    engine, device = start(caching=False)
    for number in range(4):
        engine.add(with_images(number, [(2, 5)], pixels := bytes(range(256)) * 40))
    engine.step()
    message = encode_step(device.scheduled)
    assert len(message) < 2 * len(pixels)
    received = StepDecoder().decode(message).requests
    assert [each.spec.images[0].pixels for each in received] == [pixels] * 4


def test_open_requests_hold_only_so_many_pixels(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_OPEN_PIXEL_BYTES", 25)

    async def main():
        front = dispatcher.Dispatcher([lambda _: None], None)

        def send(number, num_images=1):
            request = with_images(number, [(1, 1)] * num_images, bytes(10))
            return front.start(Plan([request], SamplingParams()), 0.0)

        first, _ = send(0), send(1)
        with pytest.raises(OverloadedError):
            send(2)
        send(3, num_images=0)
        front.abort(first)
        assert send(4).num_pixel_bytes == 10

    asyncio.run(main())
