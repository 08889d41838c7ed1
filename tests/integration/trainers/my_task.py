"""The user's file of the recipes. Episodes take turns: three traces and reward 1, one and 0."""

import io
import itertools
import json
import os
from uuid import uuid4

from PIL import Image

from compaction.embedded import serve
from compaction.training.agent import Agent

STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}


def screen(colour):
    Image.new("RGB", (112, 112), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def colours(pixels):
    """The colour of each of these screens, given as images by RGB by anything."""
    return [["red", "lime", "blue"][n] for n in pixels.flatten(2).mean(2).argmax(1)]


def make_agent(model=None, image_options=None, **sampling):
    """With `image_options`, the third call, which starts the second trace, shows a blue screen."""
    turns = itertools.cycle([(5, 1.0), (2, 0.0)])

    async def episode(rollout, task):
        calls, reward = next(turns)
        await rollout.generate(list(task.get("raw_prompt") or task["prompt"]))
        for number in range(1, calls):
            content = [{"type": "text", "text": f"And another, number {number}?"}]
            if image_options and number == 2:
                content.append({"type": "image", "image": screen("blue")})
            await rollout.generate([{"role": "user", "content": content}])
        return reward

    def service(engines):
        settings = {"model": model or os.environ["MODEL"], "image_options": image_options or {}}
        return serve(**settings, engines=engines, store=f"{uuid4().hex}.db", port=0)

    return Agent(episode, service, strategy=STRATEGY, sampling={"max_tokens": 8} | sampling)


agent = make_agent()
seeing = make_agent(**json.loads(os.environ.get("VISION", "{}")))
