"""The tokenizer that a stored rollout's ids belong to."""

from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.tokenizer import Tokenizer
from compaction.core.errors import InvalidRequestError, SettingsMismatchError

_FIX = "Give --model the files that it was served with."


def pinned_tokenizer(settings: pb.RolloutSettings, model: str | None) -> Tokenizer:
    source = model or settings.model
    try:
        files = read_model(source)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Cannot load the rollout's tokenizer. {_FIX} {error}") from None
    try:
        tokenizer = Tokenizer(files.tokenizer_json, "", ())
    except Exception as error:  # tokenizers raises plain Exception.
        raise InvalidRequestError(f"The tokenizer of {source!r} is broken: {error!r}") from None
    require_pinned(tokenizer, settings)
    return tokenizer


def require_pinned(tokenizer: Tokenizer, settings: pb.RolloutSettings) -> None:
    if tokenizer.digest != settings.tokenizer_digest:
        raise SettingsMismatchError(
            f"The tokenizer has the digest {tokenizer.digest[:12]}, and the rollout "
            f"pinned {settings.tokenizer_digest[:12]}, so its ids would be misread. {_FIX}"
        )
