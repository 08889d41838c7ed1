"""Runs a chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import jinja2
from jinja2.runtime import Context

from compaction.chat.sandbox import SANDBOX
from compaction.core.errors import InvalidRequestError, TemplateRefusedError

Turn = dict[str, Any]
Variables = Mapping[str, Any]

# Variables that the service sets, and options that only apply_chat_template understands.
RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})
# Stands in a turn's content for an image, until the template gets that content as parts.
IMAGE = f"y{secrets.token_hex(6)}image"


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self.names_ids = bool(re.search(r"\b(id|tool_call_id)\b", source))
        try:
            self.syntax = SANDBOX.parse(source)
            self._compiled = SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError(
                f"The chat template does not compile: line {error.lineno}: {error.message}"
            ) from None
        # Some vision models' templates read content only as a list of parts.
        self._only_parts = False
        self._only_parts = not self._shows("zz0") and self._shows([{"type": "text", "text": "zz0"}])

    def render(self, messages: Sequence[Turn], variables: Variables, generate: bool = True) -> str:
        messages = [
            _in_parts(m) if self._only_parts or IMAGE in m["content"] else m for m in messages
        ]
        known = {**SANDBOX.globals, **variables}
        known["messages"], known["add_generation_prompt"] = messages, generate
        try:
            # Jinja's own render() would copy the variables three more times.
            context = Context(SANDBOX, known, None, self._compiled.blocks)
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # A template is a program: it can fail in any way.
            raise TemplateRefusedError(f"The chat template failed: {error}") from None

    def _shows(self, content: object) -> bool:
        try:
            return "zz0" in self.render([{"role": "user", "content": content}], {})
        except TemplateRefusedError:
            return False


def _in_parts(turn: Turn) -> Turn:
    first, *rest = turn["content"].split(IMAGE)
    parts = [{"type": "text", "text": first}] * bool(first or not rest)
    for text in rest:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return turn | {"content": parts}


def clock_variables(clock: float) -> Variables:
    return {"strftime_now": datetime.fromtimestamp(clock, UTC).strftime}
