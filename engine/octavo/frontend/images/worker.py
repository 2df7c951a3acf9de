"""A process that decodes and resizes images, and so holds up neither server nor engine."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from octavo.errors import InvalidRequest
from octavo.frontend.images.decoding import decode_image
from octavo.frontend.images.processing import Processor
from octavo.frontend.images.refusal import image_refusal


def serve(connection: Connection, folder: str) -> None:
    """Answers with the image and its text, or with why it was refused."""
    processor = Processor(folder)
    while True:
        source, settings, param = connection.recv()
        try:
            connection.send(processor(decode_image(source, param), settings))
        except InvalidRequest as error:
            connection.send(str(error))
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:
            reason = f"it does not suit the model's image processor ({error!s:.300})"
            connection.send(str(image_refusal(param, reason)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), sys.argv[2])
    os._exit(0)
