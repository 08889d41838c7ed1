"""Marked text (see markers.py) to token ids and back."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import msgspec
import tokenizers
from fastokens._native import Tokenizer as FastTokenizer

from compaction.chat.markers import Markers

SAMPLE = (
    " Hello  world!\n\n\tif x_1 >= 12345.6:\r\n    return 'it's' # naïve café e\u0301 "
    "日本語のテキスト Привет مرحبا 🙂👩‍💻 \u00a0<b>\x00 \n"
)

# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


class Tokenizer:
    def __init__(self, tokenizer_json: str, template_text: str, stop_ids: Collection[int]) -> None:
        spec = msgspec.json.decode(tokenizer_json) | {"truncation": None, "padding": None}
        control = [t for t in spec["added_tokens"] if _is_control(t, template_text, stop_ids)]
        self.digest = hashlib.sha256(tokenizer_json.encode()).hexdigest()
        self.ids = {token["content"]: token["id"] for token in control}
        self.marker_of = {token_id: marker for marker, token_id in self.ids.items()}
        self.markers = Markers(self.ids)
        aliased = _with_aliases(spec, self.markers.aliases)
        reference = tokenizers.Tokenizer.from_str(aliased)
        vocabulary = reference.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.most_bytes_a_token = max(len(piece.encode()) for piece in [*vocabulary, *self.ids])
        self._backend = self._fastest(aliased, reference)
        self._lead = cache(self._encode)
        byte_level = (spec["decoder"] or {}).get("type") == "ByteLevel"
        self._bytes = _TokenBytes(self._backend.id_to_token) if byte_level else None

    def encode(self, marked: str, after: int | None = None) -> list[int]:
        """`after` is the token that the text follows, if any.

        Text encodes differently at the very start (SentencePiece adds "▁") and behind some
        control tokens (they strip spaces), so it is encoded behind a stand-in for that token.
        """
        if after is not None:
            anchor = self.marker_of.get(after, "0")
            ids, lead = self._encode(anchor + marked), self._lead(anchor)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self._encode(marked)

    def decode(self, ids: Sequence[int]) -> str:
        if self._bytes is None:
            return self.markers.swap(self._backend.decode(ids, skip_special_tokens=False))
        joined = b"".join(map(self._bytes.__getitem__, ids))
        return self.markers.swap(joined.decode(errors="replace"))

    def text(self, ids: Sequence[int]) -> str:
        return self.markers.reveal(self.decode(ids))

    def _encode(self, marked: str) -> list[int]:
        encoding = self._backend.encode(self.markers.swap(marked), add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def _fastest(self, aliased: str, reference: Any) -> Any:
        """fastokens is many times faster, but covers only some kinds of tokenizer."""
        try:
            fast = FastTokenizer.from_json_str(aliased)
        except ValueError:
            return reference
        text = SAMPLE + "".join(f"{a} \n{a}x {a}" for a in self.markers.aliases.values()) + SAMPLE
        ids = reference.encode(text, add_special_tokens=False).ids
        same = fast.encode(text).ids == ids and fast.decode(ids) == reference.decode(ids, False)
        return fast if same else reference


class _TokenBytes(dict[int, bytes]):
    """Each token's bytes in a byte-level vocabulary. Joining them is several times cheaper than
    either library's decoder."""

    def __init__(self, piece_of: Callable[[int], str | None]) -> None:
        self._piece_of = piece_of

    def __missing__(self, token_id: int) -> bytes:
        piece = self._piece_of(token_id) or ""  # The embedding table may be padded.
        # An added token need not be spelled in the alphabet of bytes.
        spelled = all(char in _BYTE_OF for char in piece)
        self[token_id] = bytes(_BYTE_OF[char] for char in piece) if spelled else piece.encode()
        return self[token_id]


def _is_control(token: dict[str, Any], template_text: str, stop_ids: Collection[int]) -> bool:
    """Some added tokens are ordinary text, such as runs of spaces or HTML tags."""
    content = token["content"]
    used = bool(content.strip()) and not content.isalnum() and content in template_text
    return token["special"] or token["id"] in stop_ids or used


def _with_aliases(spec: dict[str, Any], aliases: dict[str, str]) -> str:
    """The tokenizer with its control tokens renamed, so that no caller's text can spell one."""
    for token in spec["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): n for piece, n in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
        untouched = aliases.keys().isdisjoint
        model["merges"] = [(a, b) for a, b in pairs if untouched((a, b, a + b))]
    return msgspec.json.encode(spec | {"post_processor": None}).decode()
