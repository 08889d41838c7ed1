"""A message's content. The SDK imports this, so it uses nothing of the server extra."""

from hashlib import sha256
from itertools import pairwise

from compaction import v1 as pb


def around_images(message: pb.Message) -> list[str]:
    """The content, cut where its images stand."""
    cuts = [0, *(image.offset for image in message.images), None]
    return [message.content[start:end] for start, end in pairwise(cuts)]


def set_aside(data: bytes, files: dict[bytes, bytes]) -> bytes:
    """Adds an image's file to `files`, and returns the digest that names it."""
    digest = sha256(data).digest()
    files[digest] = data
    return digest
