"""An agent on the OpenAI Agents SDK, which knows nothing of the service.

    OPENAI_BASE_URL=... OPENAI_API_KEY=... python examples/openai_agent.py TASK [--stream]

Give it `rollout.openai_base_url` and `rollout.api_key`.
"""

import asyncio
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled


@function_tool
def read(path: str, lines: int) -> str:
    """Reads the first lines of a page."""
    return "\n".join(f"Line {number} of {path}." for number in range(lines))


async def main(task, stream):
    set_tracing_disabled(True)  # It would upload each episode to OpenAI.
    set_default_openai_api("chat_completions")
    agent = Agent("reader", instructions="Read, then answer.", model="policy", tools=[read])
    if stream:
        result = Runner.run_streamed(agent, task, max_turns=50)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, task, max_turns=50)
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], "--stream" in sys.argv))
