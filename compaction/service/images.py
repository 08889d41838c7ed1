"""A request's images: taken out of its messages, checked, and given their tokens."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from compaction import images
from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core.content import set_aside
from compaction.core.context import Context
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError
from compaction.core.tokens import WIDTH
from compaction.service.generation import Files, Parts
from compaction.store.rollouts import Row

T = TypeVar("T")

# Threads of their own, so that rollouts without images never queue behind this work.
_WORKERS = ThreadPoolExecutor(4, "images")


async def detach(
    request: pb.CompactAndGenerateRequest,
) -> tuple[pb.CompactAndGenerateRequest, Files]:
    """The request with digests in place of files, and the files."""
    if not any(message.images for message in request.messages):
        return request, {}
    return await _work(lambda: _by_digest(request))


async def files_of(parts: Parts, row: Row, messages: Sequence[pb.Message], given: Files) -> Files:
    """One that was not `given` must be the rollout's from an earlier call."""
    digests = dict.fromkeys(image.digest for message in messages for image in message.images)
    return {key: given.get(key) or await parts.cache.image(row, key) for key in digests}


async def seeing(parts: Parts, chat: Chat, parent: Context, files: Files) -> Chat:
    """`chat`, able to encode the parent's images and those of `files`."""
    if not (files or parent.images):
        return chat
    known = {image.digest: image.token_ids for image in parent.images}

    def expand() -> Chat:
        new, tokens = {}, 0
        for number, digest in enumerate(files, 1):
            if digest not in known:
                new[digest] = _expansion(parts, files[digest], number)
                tokens += len(new[digest]) // WIDTH
                parts.room(tokens, 0, "at least ")
        return chat.seeing(parts.model.vision.placeholder, known | new)

    return await _work(expand)


def _by_digest(
    given: pb.CompactAndGenerateRequest,
) -> tuple[pb.CompactAndGenerateRequest, dict[bytes, bytes]]:
    request, files = copied(given), dict[bytes, bytes]()
    for image in (image for message in request.messages for image in message.images):
        if data := image.data:
            image.digest = set_aside(data, files)
            image.ClearField("data")
    # Protobuf frees a cleared field's memory only with the whole message.
    return copied(request), files


def _expansion(parts: Parts, data: bytes, number: int) -> bytes:
    try:
        width, height = images.peek(data).size
        parts.limits.check("image_pixels", width * height, f"Pixels in image {number}")
        return parts.model.vision.expansion(images.decode(data).size)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Image {number} of the request: {error}") from None


async def _work(function: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, function)
