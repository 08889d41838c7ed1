"""The service's token, and the key that lets an agent generate in one rollout."""

import base64
import hmac
import struct

from compaction.core.errors import InvalidRequestError, UnauthenticatedError

TOKEN_VARIABLE = "COMPACTION_TOKEN"

_PREFIX = "sk-rollout-"
_HEAD = struct.Struct("<16sd")


def checked_token(token: str) -> str:
    """A token that was read from a file often ends in a newline."""
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequestError("The token must be printable ASCII, as it travels in a header.")
    return token


def make_key(secret: bytes, rollout_id: str, clock: float) -> str:
    """With its clock, so that it opens no later rollout of the same id."""
    signature = hmac.digest(secret, struct.pack("<d", clock) + rollout_id.encode(), "sha256")
    packed = _HEAD.pack(signature, clock) + rollout_id.encode()
    return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def open_key(secret: bytes, key: str) -> tuple[str, float]:
    """The id and the clock of the key's rollout."""
    try:
        packed = base64.urlsafe_b64decode(key.removeprefix(_PREFIX) + "==")
        (_, clock), rollout_id = _HEAD.unpack_from(packed), packed[_HEAD.size :].decode()
    except (ValueError, struct.error):
        pass
    else:
        if hmac.compare_digest(key, make_key(secret, rollout_id, clock)):
            return rollout_id, clock
    raise UnauthenticatedError("The API key is not a rollout's. Use `rollout.api_key`.")
