"""Finds the images in a step, and what they do to their requests' positions."""

from collections.abc import Iterator

import numpy as np
import torch

from octavo.layers.images import Span, StepImages
from octavo.messages import EngineRequest, Image
from octavo.scheduling.output import ScheduledRequest
from octavo.vision.encoder import Encoder


class Vision:
    """Under M-RoPE an image takes only as many positions as its longer side has tokens.

    So a token's rotary position is its place in the request plus a shift, which is never positive.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._tower = encoder, encoder.tower
        self._shifts = bool(self._tower.mrope and self._tower.mrope.shifts)

    def final_shift(self, spec: EngineRequest) -> int:
        """That of all tokens after the last image."""
        return sum(map(_shift_after, spec.images or ())) if self._shifts else 0

    def shifts(self, requests: list[ScheduledRequest]) -> Iterator[tuple[int, np.ndarray]]:
        """For each chunk that may have other shifts: its first token in the step, and those."""
        for first_token, each in _chunks(requests) if self._shifts else ():
            places = np.arange(each.start, each.start + each.num_tokens)
            shifts = np.zeros_like(places)
            for image in each.spec.images or ():
                within = np.maximum(places - image.start, 0)
                shifts += np.where(places < image.end, -within, _shift_after(image))
            yield first_token, shifts

    def images(self, requests: list[ScheduledRequest], num_tokens: int) -> StepImages | None:
        """Runs the tower on those that the step's chunks overlap."""
        tokens, features, spans, offsets, mrope = [], [], [], [], self._tower.mrope
        for first_token, each in _chunks(requests):
            end = each.start + each.num_tokens
            for number, image in enumerate(each.spec.images or ()):
                if image.end <= each.start or end <= image.start:
                    continue
                places = np.concatenate([np.arange(*run) for run in image.runs])
                low, high = map(int, np.searchsorted(places, [each.start, end]))
                if low == high:
                    continue
                tokens.append(own := places[low:high] - each.start + first_token)
                features.append(
                    self.encoder.features(image, each.spec.cache_salt)[low:high].clone()
                )
                if mrope:
                    offsets.append(mrope.offsets(image.grid, image.start, number)[low:high])
                if self._tower.bidirectional:
                    spans.append(Span(int(own[0]), each.req_index, int(places[low]), image.end))
        if not tokens:
            return None
        device, of_images = self.encoder.device, np.concatenate(tokens)
        by_token = np.zeros((num_tokens, len(mrope.sections) if mrope else 0), np.int64)
        if mrope:
            by_token[of_images] = np.concatenate(offsets)
        return StepImages(
            torch.from_numpy(of_images).to(device),
            torch.cat(features),
            mrope,
            torch.from_numpy(by_token).to(device),
            self._tower.bidirectional,
            spans,
            self._tower.filler_id,
            {},
        )


def _shift_after(image: Image) -> int:
    return max(image.grid) - (image.end - image.start)


def _chunks(requests: list[ScheduledRequest]) -> Iterator[tuple[int, ScheduledRequest]]:
    """Given all in the step's order: those with images, each with its first token there."""
    first_token = 0
    for each in requests:
        if each.tokens and each.spec.images:
            yield first_token, each
        first_token += each.num_tokens
