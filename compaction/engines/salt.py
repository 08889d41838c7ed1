"""Keeps an engine from reusing a prefix cache that older weights filled."""

import secrets
from typing import NamedTuple

from compaction.engines.engine import Sample


class Salt(NamedTuple):
    """Only requests with the same `text` share a cache. It is random, as versions can recur."""

    # What the engine last said of its weights.
    version: str = ""
    text: str = ""

    def after(self, sample: Sample) -> "Salt":
        version = sample.weight_versions[-1].version if sample.weight_versions else self.version
        return (
            self if self.text and version == self.version else Salt(version, secrets.token_hex(8))
        )

    def is_stale(self, sample: Sample) -> bool:
        """Whether newer weights than the salt's read the prompt.

        That is settled before any token is sampled, so sampling again favours no kind of reply.
        """
        return bool(sample.weight_versions) and sample.weight_versions[0].version != self.version
