"""Where a prompt's images make a chunk end."""

from octavo.request import Request

_MOST_IN_A_CHUNK = 16  # Each is a run of the tower, however few its tokens are.


def with_few_images(request: Request, num_tokens: int) -> int:
    start = request.num_computed
    later = request.images_starting(start, start + num_tokens)[_MOST_IN_A_CHUNK:]
    return later[0].start - start if later else num_tokens


def longest_image(request: Request) -> int:
    return max((image.end - image.start for image in request.spec.images or ()), default=0)


def around_images(request: Request, num_tokens: int, room: int) -> int:
    """For images with bidirectional attention, which no chunk may cut.

    A chunk ends before such an image. If it starts there, it takes all of it or nothing.
    """
    start = request.num_computed
    for image in request.spec.images or ():
        if num_tokens and image.start < start + num_tokens < image.end:
            if start < image.start:
                return image.start - start
            return image.end - start if image.end - start <= room else 0
    return num_tokens
