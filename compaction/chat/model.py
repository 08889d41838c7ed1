"""A model's tokenizer and templates, from which each rollout gets its Chat."""

import hashlib
import json
import time
from copy import deepcopy
from functools import lru_cache
from typing import Any

from compaction import v1 as pb
from compaction.chat import samples
from compaction.chat.chat import Chat
from compaction.chat.dialect import Dialect
from compaction.chat.files import ModelFiles
from compaction.chat.parser import NO_CALLS, REASONING_FORMATS, Parser
from compaction.chat.probe import probe
from compaction.chat.template import RESERVED, Template, clock_variables
from compaction.chat.tokenizer import Tokenizer
from compaction.chat.vision import Vision
from compaction.core.errors import InvalidRequestError, TemplateRefusedError


class ChatModel:
    def __init__(
        self, files: ModelFiles, reply_format: pb.ReplyFormat, image_options_json: str = ""
    ) -> None:
        self._special_tokens, self._reply_format = files.special_tokens, reply_format
        self._templates = {name: Template(source) for name, source in files.templates.items()}
        sources = "\0".join(files.templates.values())
        self.template_digest = hashlib.sha256(sources.encode()).hexdigest()
        self.tokenizer = Tokenizer(files.tokenizer_json, sources, files.stop_ids)
        self.tokenizer.encode("")  # Loads it, which no request should wait for.
        eos = self.tokenizer.ids.get(files.special_tokens.get("eos_token", ""))
        self.stop_ids = files.stop_ids | ({eos} if eos is not None else set())
        self.vocab_size = max(files.vocab_size, self.tokenizer.size)
        self.window = files.window
        self.vision = Vision(files, self.tokenizer.marker_of, image_options_json)
        self.dialect = lru_cache(256)(self._probe)

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def chat(self, options_json: str, tools: list[Any], clock: float) -> Chat:
        return self.chat_with(options_json, self.tokenizer.markers.hide_in(tools), clock)

    def chat_with(self, options_json: str, hidden: list[Any], clock: float) -> Chat:
        """Given tools with their markers hidden. Nothing changes them, so Chats can share them."""
        dialect = self.dialect(options_json, bool(hidden))
        if hidden:
            check_tools(dialect)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in hidden}
        return Chat(self.tokenizer, dialect, self.variables(options_json, hidden, clock), schemas)

    def _probe(self, options_json: str, with_tools: bool) -> Dialect:
        if not self.has_template:
            raise TemplateRefusedError(
                "The model has no chat template. Send token_ids, or serve with --chat-template."
            )
        template = self._templates.get("tool_use" if with_tools else "", self._templates["default"])
        known = self.tokenizer.marker_of
        dialect = Dialect(
            template=template,
            markers=self.tokenizer.markers,
            parser=Parser(REASONING_FORMATS[0], NO_CALLS),
            stops=frozenset(known[stop] for stop in self.stop_ids if stop in known),
        )
        tools = deepcopy(samples.TOOLS)
        variables = self.variables(options_json, tools if with_tools else [], time.time())
        dialect = probe(dialect, variables, json.loads(options_json or "{}"), self._reply_format)
        # Jinja's sandbox lets a `set` block write into any dict, and rollouts share their tools.
        if tools != samples.TOOLS:
            raise TemplateRefusedError("The chat template changes the tools that it is given.")
        return dialect

    def variables(self, options_json: str, tools: list[Any], clock: float) -> dict[str, Any]:
        options = json.loads(options_json or "{}")
        if reserved := sorted(options.keys() & RESERVED):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {reserved[0]!r}: the service decides that."
            )
        given = {"documents": None, **self._special_tokens, **clock_variables(clock)}
        return {**given, **options, "tools": tools or None}


def check_tools(dialect: Dialect) -> None:
    if not dialect.shows_tools:
        raise TemplateRefusedError(
            "The chat template ignores tools, so the model would never see them. Describe "
            "them in the system message instead, or serve with another --chat-template."
        )
    if dialect.parser.calls is NO_CALLS:
        raise TemplateRefusedError(
            "No known reply format reads this template's tool calls. Give one as "
            "reply_format.tool_calls in the server's config, or `syntax: none` there to get "
            "the calls as text (docs/templates.md)."
        )
