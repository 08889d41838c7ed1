"""`compaction doctor`: the checks that `serve` makes at start-up, printed."""

import argparse
from contextlib import AsyncExitStack

import uvloop

from compaction import v1 as pb
from compaction.chat.report import report
from compaction.cli.config import load_config
from compaction.service.engine_setup import open_engine
from compaction.service.pins import Pins
from compaction.service.startup import check_config, load_model


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments)
    config.engine_wait_seconds = 0
    uvloop.run(_examine(config))
    return 0


async def _examine(config: pb.ServerConfig) -> None:
    limits, model = check_config(config), await load_model(config)
    pins = Pins(config, model, limits)
    defaults = pins.defaults()
    for topic, finding in report(model, defaults.chat_template_kwargs_json):
        print(f"{topic:24} {finding}", flush=True)
    if not config.engines:
        print(
            f"{'engine':24} not checked: pass --engine. Without one, serve loads the model itself."
        )
        return
    async with AsyncExitStack() as stack:
        engine = await open_engine(config, model, stack)
        print(f"{'engine':24} {engine.describe()}", flush=True)
        await pins.fit(defaults, engine)
