"""From an image's file to a model's inputs, in the one way that service and trainer share."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from compaction.core.errors import InvalidRequestError

# Pillow reads many more, some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Inputs with one value a token, which say whether it belongs to an image.
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def peek(data: bytes) -> ImageFile.ImageFile:
    """Reads no more than the header."""
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(f"The image has too many pixels. {error}") from None
    except (OSError, ValueError):
        raise InvalidRequestError("The image is not a PNG, JPEG, WebP or GIF file.") from None


def decode(data: bytes) -> Image.Image:
    """Upright, and on white where it is transparent, as vLLM takes it."""
    image: Image.Image = peek(data)
    try:
        image.load()
        image = ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InvalidRequestError(f"The image is corrupt: {error}") from None
    if image.mode.startswith("I"):  # Pillow would clip it to white.
        raise InvalidRequestError("The image is 16-bit greyscale. Convert it to 8 bits.")
    # vLLM leaves an RGB file as it is, even if it names one of its colours as transparent.
    if image.has_transparency_data and image.mode != "RGB":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def data_url(data: bytes) -> str:
    return f"data:{peek(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


class Processed:
    """What a transformers processor makes of rows of images."""

    def __init__(
        self, processor: Any, rows: Sequence[Sequence[Image.Image]], options: Mapping[str, Any]
    ) -> None:
        inputs = processor(
            text=[processor.image_token * len(row) for row in rows],
            images=[list(row) for row in rows],
            images_kwargs=dict(options),
            text_kwargs={"add_special_tokens": False, "padding": True, "return_tensors": "pt"},
        )
        ids, mask = np.asarray(inputs.pop("input_ids")), np.asarray(inputs.pop("attention_mask"))
        # Each row's expanded placeholders, one after another.
        self.token_ids: list[list[int]] = [
            row[used == 1].tolist() for row, used in zip(ids, mask, strict=True)
        ]
        self._typed = {
            name: np.unique(ids[np.asarray(inputs.pop(name)) == 1])
            for name in _TOKEN_TYPES
            if name in inputs
        }
        self.tensors: dict[str, Any] = dict(inputs)

    def token_types(self, input_ids: Any) -> dict[str, Any]:
        """The inputs, if the model has any, that mark the images' tokens among `input_ids`."""
        import torch

        return {
            name: torch.from_numpy(np.isin(input_ids, ids).astype(np.int64))
            for name, ids in self._typed.items()
        }
