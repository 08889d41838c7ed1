"""Builds a service from its config, and refuses a bad one before it takes any traffic."""

import asyncio
import json
import logging
import resource
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import pairwise
from typing import Any

from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.model import ChatModel
from compaction.chat.report import REFUSED, report
from compaction.core import sampling, strategy
from compaction.core.errors import InvalidRequestError
from compaction.core.flags import reject_history_flags
from compaction.core.limits import Limits
from compaction.service.engine_setup import open_engine
from compaction.service.pins import Pins, template_options
from compaction.service.service import Service
from compaction.store import shared
from compaction.store.database import open_database

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_service(config: pb.ServerConfig, module: Any = None) -> AsyncIterator[Service]:
    limits = check_config(config)
    _make_room_for_connections(limits)
    async with AsyncExitStack() as stack:
        db = await open_database(config.store or "compaction.db")
        stack.push_async_callback(db.close)
        model = await load_model(config)
        # The tokenizer loads, or is refused, on first use. That must not fall to a call.
        await asyncio.to_thread(model.tokenizer.encode, "")
        pins = Pins(config, model, limits)
        defaults = pins.defaults()  # Before an engine takes minutes to start.
        findings = report(model, defaults.chat_template_kwargs_json)
        if refused := [topic for topic, finding in findings if finding.startswith(REFUSED)]:
            logger.warning(
                "The template refuses %s. `compaction doctor` says why.", "; ".join(refused)
            )
        engine = await open_engine(config, model, stack, module)
        logger.info("Engine: %s", engine.describe())
        await pins.fit(defaults, engine)
        service = Service(model, engine, db, pins, limits, await db.peek(shared.secret))
        stack.push_async_callback(service.stop)
        await service.engine_state.restore_own()
        yield service


def check_config(config: pb.ServerConfig) -> Limits:
    """What can be refused without loading anything."""
    limits = Limits(config.limits)
    template_options(config.chat_template_kwargs_json, limits)
    reject_history_flags(list(_vllm_options(config.vllm_args)), "vLLM's arguments")
    strategy.resolve(config.strategy)
    sampling.resolve(config.sampling)
    if not config.model:
        raise InvalidRequestError("No model is set. Pass --model NAME_OR_DIR.")
    if config.vllm_args and "vllm" not in config.engines:
        raise InvalidRequestError("vllm_args need --engine vllm.")
    return limits


def _make_room_for_connections(limits: Limits) -> None:
    """Each generation holds a socket, and the usual limit of open files is only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a maximum that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    granted, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < granted // 2 < limits.values.calls_in_flight:
        logger.warning("Only %d files may be open, so calls queue past half of that.", granted)
        limits.values.calls_in_flight = granted // 2


def _vllm_options(arguments: Sequence[str]) -> Iterator[dict[str, object]]:
    """vLLM takes JSON as `--option {...}`, and one key of it as `--option.key value`."""
    words = [word for argument in arguments for word in argument.split("=", argument[:2] == "--")]
    for option, value in pairwise(words):
        with suppress(ValueError):
            yield {option.rpartition(".")[2]: json.loads(value)}


async def load_model(config: pb.ServerConfig) -> ChatModel:
    files = await asyncio.to_thread(read_model, config.model, config.chat_template)
    model = await asyncio.to_thread(
        ChatModel, files, config.reply_format, config.image_options_json
    )
    if config.image_options_json:  # Bad options are better found now than on the first image.
        await asyncio.to_thread(model.vision.expansion, (512, 512))
    return model
