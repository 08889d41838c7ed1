"""What a rollout pins when it starts: the server's defaults with the request laid over them."""

import json
import time
from typing import Any

from compaction import v1 as pb
from compaction.chat import samples
from compaction.chat.chat import Chat
from compaction.chat.model import ChatModel
from compaction.core import sampling, strategy
from compaction.core.errors import SettingsMismatchError, TemplateRefusedError
from compaction.core.flags import reject_history_flags
from compaction.core.limits import Limits
from compaction.engines.engine import Engine
from compaction.service import checks, custom_steps


class Pins:
    def __init__(self, config: pb.ServerConfig, model: ChatModel, limits: Limits) -> None:
        self._config, self._model, self._limits = config, model, limits
        self._identity: dict[str, Any] = {
            "model": config.model,
            "tokenizer_digest": model.tokenizer.digest,
            "template_digest": model.template_digest,
            "image_options_json": config.image_options_json,
        }

    def defaults(self) -> pb.RolloutSettings:
        """What a rollout that asks for nothing gets. Some templates run only when given tools."""
        try:
            return self.pin(pb.StartRolloutRequest(), [])
        except TemplateRefusedError:
            text = json.dumps(samples.TOOLS)
            return self.pin(pb.StartRolloutRequest(tools_json=text), self.tools(text))

    def pin(self, request: pb.StartRolloutRequest, tools: list[Any]) -> pb.RolloutSettings:
        """Refuses here whatever would otherwise fail on the rollout's first call."""
        config = self._config
        options = template_options(config.chat_template_kwargs_json, self._limits)
        options |= template_options(request.chat_template_kwargs_json, self._limits)
        settings = pb.RolloutSettings(
            **self._identity,
            tools_json=request.tools_json,
            chat_template_kwargs_json=json.dumps(options) if options else "",
            strategy=strategy.resolve(
                (request if request.HasField("strategy") else config).strategy
            ),
            sampling=sampling.resolve(config.sampling, request.sampling),
            clock=time.time(),
            lora=request.lora,
            refuse_rewrites=(
                request if request.HasField("refuse_rewrites") else config
            ).refuse_rewrites,
        )
        custom_steps.check(settings.strategy, self._limits)
        stops = settings.sampling.stop_token_ids
        checks.check_token_ids(stops, self._model.vocab_size, "sampling.stop_token_ids")
        if self._model.has_template or options or request.tools_json:
            self.chat(settings, tools)
        return settings

    async def fit(self, settings: pb.RolloutSettings, engine: Engine) -> None:
        """Completes the settings with what depends on the engine, or refuses them."""
        window = self._limits.usable(engine.window)
        reserve = strategy.reserve(settings.strategy, window, self._count)
        settings.summary_reserve = reserve
        strategy.fit(settings.strategy, window, reserve, settings.sampling.max_tokens)
        strategy.check_fits(settings.strategy, window, reserve)
        await engine.check(settings.sampling)

    def _count(self, text: str) -> int:
        tokenizer = self._model.tokenizer
        return len(tokenizer.encode(tokenizer.markers.hide(text)))

    def tools(self, text: str) -> list[Any]:
        """As `pin` and `chat` take them. This is nearly all the work of building a Chat."""
        hidden: list[Any] = self._model.tokenizer.markers.hide_in(
            checks.load_tools(text, self._limits)
        )
        return hidden

    def chat(self, settings: pb.RolloutSettings, tools: list[Any]) -> Chat:
        return self._model.chat_with(settings.chat_template_kwargs_json, tools, settings.clock)

    def require_same(self, settings: pb.RolloutSettings) -> None:
        for name, current in self._identity.items():
            if (pinned := getattr(settings, name)) != current:
                raise SettingsMismatchError(
                    f"The rollout pinned {name} {pinned!r}, and the server now has {current!r}. "
                    "Finish the rollout, or serve what it started with."
                )


def template_options(text: str, limits: Limits) -> dict[str, object]:
    options: dict[str, object] = limits.load_json(text, dict, "chat_template_kwargs")
    reject_history_flags(options, "chat_template_kwargs")
    return options
