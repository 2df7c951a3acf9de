"""Where an image's tokens see each other both ways, no chunk may end among them."""

from octavo.request import Request


def longest_image(request: Request) -> int:
    return max((image.end - image.start for image in request.spec.images or ()), default=0)


def around_images(request: Request, num_tokens: int, room: int) -> int:
    """A chunk ends before the image that it would cut. If it starts there, it takes all or none."""
    start = request.num_computed
    for image in request.spec.images or ():
        if num_tokens and image.start < start + num_tokens < image.end:
            if start < image.start:
                return image.start - start
            return image.end - start if image.end - start <= room else 0
    return num_tokens
