"""What one kind of engine must say to be served by the shared HTTP engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, NamedTuple

import msgspec

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Job, Sample
from compaction.engines.modes import PROCESSED, RAW, Applied
from compaction.engines.server import Body, Server

# Samples one token after `Known.ids` with these settings, and gives its logprob.
Probe = Callable[[pb.Sampling], Awaitable[float]]


class Known(NamedTuple):
    """What the service knows of the model, for finding out about an engine."""

    model: str
    vocab_size: int
    # Some text, and its ids. The token that follows it should be uncertain.
    text: str
    ids: list[int]


class Card(msgspec.Struct):
    id: str
    root: str | None = None
    # Set on a LoRA adapter's card.
    parent: str | None = None
    max_model_len: int | None = None
    context_window: int | None = None


class Cards(msgspec.Struct):
    data: list[Card]


class _Tokens(msgspec.Struct):
    tokens: list[int] | None = None


class Mapping(ABC):
    name: ClassVar[str]
    route: str
    # What to do to get the other kind of logprobs.
    for_processed: ClassVar[str]
    for_raw: ClassVar[str]
    takes_images = False
    takes_salt = True
    # What its URL may set after a "?".
    options: ClassVar[tuple[str, ...]] = ("model",)

    def __init__(self, server: Server, known: Known) -> None:
        self.server, self.known, self.model = server, known, known.model

    @abstractmethod
    async def connect(self) -> int:
        """Learns what requests need, and returns the window."""

    @abstractmethod
    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str) -> Sample:
        """One request. Its ids end in the stop token, if any. Its logprob mode is left unset."""

    def cannot(self, sampling: pb.Sampling, job: Job) -> str:
        """Why the engine would not do exactly this, if it would not."""
        return ""

    async def find_applied(self, probe: Probe) -> Applied:
        """With top_k=1 the sampled token is certain, so only a processed logprob is 0."""
        return RAW if await probe(pb.Sampling(top_k=1)) else PROCESSED

    async def find_applied_by_heat(self, probe: Probe) -> Applied:
        """For engines whose greedy path reports other logprobs than their usual one.

        So much heat makes all tokens equally likely, which the model's own two likeliest are not.
        """
        logprob = await probe(pb.Sampling(temperature=10_000, top_k=2))
        if abs(logprob + math.log(2)) < 1e-3:
            return PROCESSED
        heated = abs(logprob + math.log(self.known.vocab_size)) < 0.5
        return frozenset({"temperature"}) if heated else RAW

    async def find_model(self) -> Card:
        listed = await self.server.ask("/v1/models", Cards)
        models = [card for card in listed.data if not card.parent]
        if not models:  # A gateway lists a model only once a worker serves it.
            raise UnavailableError(f"The engine at {self.server.name} lists no model.")
        chosen = self.server.url.query.get("model")
        named = [card for card in models if (chosen or self.known.model) in (card.id, card.root)]
        if not named and (chosen or len({card.root or card.id for card in models}) > 1):
            raise InvalidRequestError(
                f"The engine at {self.server.name} serves {[card.id for card in models]}. End its "
                "URL in ?model=NAME, with the one to use."
            )
        card = (named or models)[0]
        self.model = card.id
        return card

    async def compare_tokenizers(self) -> None:
        """Ids mean nothing to an engine that runs another model than --model names."""
        asked = {"model": self.model, "prompt": self.known.text, "add_special_tokens": False}
        try:
            theirs = (await self.server.ask("/tokenize", _Tokens, asked)).tokens
        except EngineFailedError:  # Gateways and --tokens-only servers have no tokenizer.
            return
        if theirs is not None and theirs != self.known.ids:
            raise InvalidRequestError(
                f"The engine at {self.server.name} serves {self.model!r}, whose tokenizer is not "
                f"that of {self.known.model!r}. Pass the engine's model as --model."
            )

    async def post(self, fields: dict[str, Any], key: bytes, prompt: Prompt) -> bytes:
        """Sends `fields` with the prompt under `key`. Its ids are not encoded again."""
        head = msgspec.json.encode(fields)[:-1]
        body = Body(b'%b,"%b":[' % (head, key), *prompt.chunks, b"]}")
        return await self.server.request(self.route, body)
