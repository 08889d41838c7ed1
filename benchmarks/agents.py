"""Agents that play the workload, each over one interface. `generate` takes a tool result's text,
or None to begin with the task."""

from msgspec import Raw, json

from benchmarks import workload


class SdkAgent:
    def __init__(self, rollout, task=workload.TASK):
        self.rollout, self._task = rollout, task

    def generate(self, text):
        """It is a coroutine if the rollout's is."""
        new = self._task if text is None else workload.answer(self.rollout.last_reply, text)
        return self.rollout.generate(new)


class _HttpAgent:
    """It sends its whole history each time, as any harness does, but encodes a message once."""

    def __init__(self, session, url, key, fields):
        self._session, self._url, self._fields = session, url, {"model": "instant"} | fields
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self.history, self._reply = [], None

    async def generate(self, text):
        new = self._task if text is None else self._answer(self._reply, text)
        self.history += [Raw(json.encode(message)) for message in new]
        body = json.encode(self._fields | {"messages": self.history})
        async with self._session.post(self._url, data=body, headers=self._headers) as response:
            answered = await response.read()
        assert response.status == 200, answered
        self._reply = json.decode(answered)


class OpenAiAgent(_HttpAgent):
    def __init__(self, session, base_url, key="none", task=workload.TASK, tools=workload.TOOLS):
        super().__init__(session, f"{base_url}/chat/completions", key, {"tools": tools})
        self._task = task

    def _answer(self, reply, text):
        message = reply["choices"][0]["message"]
        # molt does not parse replies, so there a call has no id.
        call = (message.get("tool_calls") or [{"id": "unparsed"}])[0]
        return [message, {"role": "tool", "tool_call_id": call["id"], "content": text}]


class AnthropicAgent(_HttpAgent):
    def __init__(self, session, base_url, key, task=workload.TASK, tools=workload.TOOLS):
        system, *self._task = task
        described = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in (tool["function"] for tool in tools)
        ]
        fields = {"system": system["content"], "tools": described, "max_tokens": 4096}
        super().__init__(session, f"{base_url}/v1/messages", key, fields)

    def _answer(self, reply, text):
        blocks = reply["content"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": text}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]


async def over_grpc(client, _, task=workload.TASK, tools=workload.TOOLS, **options):
    return SdkAgent(await client.start_rollout(tools=tools, **options), task)


async def over_openai(client, session, **changes):
    rollout = await client.start_rollout()
    agent = OpenAiAgent(session, rollout.openai_base_url, rollout.api_key, **changes)
    agent.rollout = rollout
    return agent


async def over_anthropic(client, session, **changes):
    rollout = await client.start_rollout()
    agent = AnthropicAgent(session, rollout.anthropic_base_url, rollout.api_key, **changes)
    agent.rollout = rollout
    return agent
