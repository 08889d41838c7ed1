"""Marked text (see markers.py) to token ids and back."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import msgspec
import tokenizers
from fastokens._native import Tokenizer as FastTokenizer

from compaction.chat.markers import Markers
from compaction.core.errors import InvalidRequestError

SAMPLE = (
    " Hello  world!\n\n\tif x_1 >= 12345.6:\r\n    return 'it's' # naïve café e\u0301 "
    "日本語のテキスト Привет مرحبا 🙂👩‍💻 \u00a0<b>\x00 \n"
)

# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Tokenizer:
    def __init__(self, tokenizer_json: str, template_text: str, stop_ids: Collection[int]) -> None:
        spec = _read(tokenizer_json)
        control = [t for t in spec["added_tokens"] if _is_control(t, template_text, stop_ids)]
        self.digest = hashlib.sha256(tokenizer_json.encode()).hexdigest()
        self.ids = {token["content"]: token["id"] for token in control}
        self.marker_of = {token_id: marker for marker, token_id in self.ids.items()}
        self.markers = Markers(self.ids)
        _rename(spec, self.markers.aliases)
        self._added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._json = msgspec.json.encode(spec)
        pieces = _pieces(spec)
        self.size: int = max(pieces) + 1
        self.most_bytes_a_token = max(map(len, map(str.encode, [*pieces.values(), *self.ids])))
        self._lead = cache(self._encode)
        byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"
        self._bytes = _TokenBytes(pieces) if byte_level else None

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

    @cached_property
    def _backend(self) -> Any:
        """fastokens is many times faster, but covers only some kinds of tokenizer.

        Loading is most of the start-up, and commands that only decode bytes do without it.
        """
        aliased = self._json.decode()
        reference = tokenizers.Tokenizer.from_str(aliased)
        self._check_ids(reference)
        try:
            fast = FastTokenizer.from_json_str(aliased)
        except ValueError:
            return reference
        text = SAMPLE + "".join(f"{a} \n{a}x {a}" for a in self.markers.aliases.values()) + SAMPLE
        ids = reference.encode(text, add_special_tokens=False).ids
        same = fast.encode(text).ids == ids and fast.decode(ids) == reference.decode(ids, False)
        return fast if same else reference

    def _check_ids(self, reference: Any) -> None:
        """We read added tokens' ids from the file, while the library counts them for itself."""
        for content, stated in self._added.items():
            if (loaded := reference.token_to_id(content)) != stated:
                raise InvalidRequestError(
                    f"tokenizer.json gives {self.marker_of.get(stated, content)!r} the id {stated}"
                    f", but it loads as {loaded}. Added tokens must follow the vocabulary with no "
                    "gap: fill it with unused tokens, or correct the id."
                )


class _TokenBytes(dict[int, bytes]):
    """Each token's bytes in a byte-level vocabulary. Joining them is several times cheaper than
    either library's decoder."""

    def __init__(self, pieces: Mapping[int, str]) -> None:
        self._pieces = pieces

    def __missing__(self, token_id: int) -> bytes:
        piece = self._pieces.get(token_id, "")  # The embedding table may be padded.
        # An added token need not be spelled in the alphabet of bytes.
        spelled = all(char in _BYTE_OF for char in piece)
        self[token_id] = bytes(_BYTE_OF[char] for char in piece) if spelled else piece.encode()
        return self[token_id]


def _is_control(token: dict[str, Any], template_text: str, stop_ids: Collection[int]) -> bool:
    """Some added tokens are ordinary text, such as runs of spaces or HTML tags."""
    content = token["content"]
    used = bool(content.strip()) and not content.isalnum() and content in template_text
    return token["special"] or token["id"] in stop_ids or used


def _read(tokenizer_json: str) -> dict[str, Any]:
    """The merges stay as text: they are most of the file, and seldom need a change."""
    parts = _decode_object(tokenizer_json)
    model = _decode_object(parts.pop("model"))
    spec = {key: msgspec.json.decode(raw) for key, raw in parts.items()}
    spec["model"] = {k: v if k == "merges" else msgspec.json.decode(v) for k, v in model.items()}
    return spec | {"truncation": None, "padding": None, "post_processor": None}


def _pieces(spec: dict[str, Any]) -> dict[int, str]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        pieces = dict(zip(vocab.values(), vocab, strict=True))
    else:
        pieces = {n: piece for n, (piece, _) in enumerate(vocab)}
    return pieces | {token["id"]: token["content"] for token in spec["added_tokens"]}


def _rename(spec: dict[str, Any], aliases: dict[str, str]) -> None:
    """Gives the control tokens their aliases, so that no caller's text can spell one."""
    for token in spec["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    model, untouched = spec["model"], aliases.keys().isdisjoint
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    elif not untouched(model["vocab"]):
        model["vocab"] = {aliases.get(piece, piece): n for piece, n in model["vocab"].items()}
        if "merges" in model:
            merges = msgspec.json.decode(model["merges"], type=list[str | tuple[str, str]])
            pairs = (m.split(" ") if isinstance(m, str) else m for m in merges)
            model["merges"] = [(a, b) for a, b in pairs if untouched((a, b, a + b))]
