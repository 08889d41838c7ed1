"""A message's content. The SDK imports this, so it uses nothing of the server extra."""

from itertools import pairwise

from compaction import v1 as pb


def around_images(message: pb.Message) -> list[str]:
    """The content, cut where its images stand."""
    cuts = [0, *(image.offset for image in message.images), None]
    return [message.content[start:end] for start, end in pairwise(cuts)]
