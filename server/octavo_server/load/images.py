"""Adds random images to conversations."""

import base64
import io
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from octavo_server.load.conversation import Conversation, Turn
from octavo_server.load.flags import ImageBucket
from octavo_server.load.prompts import PromptSource

# Noise with this grain compresses about as well as a photo. Finer noise makes far larger files.
_GRAIN_PIXELS = 8
_JPEG_QUALITY = 85


@dataclass
class WithImages:
    """Another source's conversations, with new images in every turn."""

    source: PromptSource
    num_images: int
    range_ratio: float
    buckets: Sequence[ImageBucket]
    seed: int

    def conversations(self, count: int, content_seed: int) -> list[Conversation]:
        sizes = random.Random(f"image sizes/{self.seed}")
        content = random.Random(f"images/{content_seed}")
        spread = spread_of(self.num_images, self.range_ratio)
        weights = [bucket.weight for bucket in self.buckets]

        def with_images(turn: Turn) -> Turn:
            num_images = self.num_images + sizes.randint(-spread, spread)
            buckets = sizes.choices(self.buckets, weights, k=num_images)
            urls = tuple(_random_image_url(bucket, content) for bucket in buckets)
            return turn._replace(image_urls=urls)

        conversations = self.source.conversations(count, content_seed)
        return [[with_images(turn) for turn in conversation] for conversation in conversations]


def spread_of(num_images: int, range_ratio: float) -> int:
    """How many images more or fewer than `num_images` a turn may have."""
    # Rounded first, or the error in 25 * 0.28 would widen the range by one.
    return math.ceil(round(num_images * range_ratio, 6))


def _random_image_url(bucket: ImageBucket, rng: random.Random) -> str:
    # The extra grain keeps the smallest images from being one colour, which could repeat.
    columns, rows = (math.ceil(side / _GRAIN_PIXELS) + 1 for side in (bucket.width, bucket.height))
    noise = Image.frombytes("RGB", (columns, rows), rng.randbytes(3 * columns * rows))
    image = noise.resize((bucket.width, bucket.height), Image.Resampling.BILINEAR)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
