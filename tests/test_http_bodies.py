"""Bodies that are malformed, oversized or deep get a 4xx and change nothing. Large ones work."""

import gc
import gzip
import json
import random
import socket
import threading
from itertools import pairwise

import httpx
import pytest

from compaction.api import splitting
from compaction.api.bodies import Bodies
from compaction.core.echoes import Said
from tests.support.agents import AGENTS, OpenAIAgent, finished, said, shape
from tests.support.engine import Say
from tests.support.stack import user, wait_until

PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"]
HELLO = b'{"role":"user","content":"Hi."}'
PADDING = b" " * 2**20


def body(messages=HELLO, more=b""):
    return b'{"model":"m","messages":[%b]%b}' % (messages, more)


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def called(arguments):
    """In both dialects at once."""
    call = json.dumps({"function": {"name": "f", "arguments": arguments.decode()}}).encode()
    use = b'{"type":"tool_use","id":"c","name":"f","input":%b}' % arguments
    return [
        body(b'%b,{"role":"assistant",%b},%b' % (HELLO, fields, HELLO))
        for fields in (b'"tool_calls":[%b]' % call, b'"content":[%b]' % use)
    ]


def with_schema(schema):
    tools = (
        b'"type":"function","function":{"name":"f","parameters":%b}',
        b'"name":"f","input_schema":%b',
    )
    return [body(more=b',"tools":[{%b}]' % (tool % schema)) for tool in tools]


BAD = {
    "empty": b"",
    "not JSON": b"{]",
    "cut": body()[:-5],
    "a list": b"[]",
    "no messages": b'{"model":"m"}',
    "empty messages": body(b""),
    "two lists": body(more=b',"messages":[%b]' % HELLO),
    "not a message": body(b"5"),
    "unknown role": body(b'{"role":"robot","content":"Hi."}'),
    "content is a number": body(b'{"role":"user","content":5}'),
    "unknown part": body(b'{"role":"user","content":[{"type":"input_audio"}]}'),
    "not UTF-8": body(b'{"role":"user","content":"\xff"}'),
    "lone surrogate": body(b'{"role":"user","content":"\\ud800"}'),
    "NaN": body(more=b',"temperature":NaN'),
    "huge number": body(more=b',"temperature":1e999'),
    "wrong type": body(more=b',"stream":"yes"'),
    "bad tool": body(more=b',"tools":[{"type":"function"}]'),
    "empty stop": body(more=b',"stop":[""],"stop_sequences":[""]'),
    "very deep": body(more=b',"metadata":' + b"[" * 100_000 + b"]" * 100_000),
    "too many new messages": body(b",".join([HELLO] * 10_001)),
    "deep tools": with_schema(nested(300)),
    "deep arguments": called(nested(300)),
    "arguments are a list": called(b"[1]"),
    "wide arguments": called(b'{"a":[%b0]}' % (b"0," * 250_000)),
    "wide field": body(more=b',"system":[%b0],"tools":[%b0]' % ((b"0," * 150_000,) * 2)),
    "too much new text": body(b",".join([b'{"role":"user","content":"%b"}' % PADDING] * 17)),
    "large and cut": body(HELLO + PADDING)[:-1],
    "large with a stray comma": body(HELLO + b"," + PADDING),
    "large with two lists": body(HELLO + PADDING, b',"messages":[%b]' % HELLO),
    "large and deep": b"[" * 2**21,
    "large and wide": body(b"0," * 2**19 + b"0"),
    "large message": body(b'{"role":"user","content":"%b"}' % (b"x" * 2**24)),
}


def post(rollout, path, content, **headers):
    headers = {"x-api-key": rollout.api_key} | headers
    url = rollout.anthropic_base_url + path
    return httpx.post(url, content=content, headers=headers, verify=False)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_body_is_refused_and_changes_nothing(served, name):
    rollout = served.client.start_rollout()
    for path in PATHS:
        content = BAD[name] if isinstance(BAD[name], bytes) else BAD[name]["messages" in path]
        response = post(rollout, path, content)
        assert response.status_code == 400, response.text
        assert response.json()["error"]["type"] == "invalid_request_error"
    assert (served.engine.log, list(served.client.list_calls(rollout.rollout_id))) == ([], [])
    assert post(rollout, PATHS[0], body()).status_code == 200


@pytest.mark.parametrize("place", ["fields", "message"])
def test_the_limit_on_json_values_counts_an_object_once(served, place):
    def status(objects):
        notes = b',"metadata":[%b]' % b",".join([b'{"a":1}'] * objects)
        content = body(more=notes) if place == "fields" else body(HELLO[:-1] + notes + b"}")
        return post(served.client.start_rollout(), PATHS[0], content).status_code

    assert (status(49_990), status(50_010)) == (200, 400)


@pytest.mark.parametrize("kept", range(1, 6))
def test_a_remembered_body_that_is_cut_after_a_comma_is_refused(served, kept):
    rollout = served.client.start_rollout()
    assert post(rollout, PATHS[2], body(b",".join([HELLO] * 6))).status_code == 200
    assert post(rollout, PATHS[2], body((HELLO + b",") * kept + b" ")).status_code == 400


def test_an_oversized_body_is_refused_however_it_comes(start):
    rollout = start(http_port=0, limits={"message_bytes": 100_000}).client.start_rollout()
    large, zipped = body(HELLO + b" " * 100_000), {"content-encoding": "gzip"}
    assert post(rollout, PATHS[0], large).status_code == 413
    assert post(rollout, PATHS[1], iter([large])).json()["error"]["type"] == "request_too_large"
    assert post(rollout, PATHS[0], gzip.compress(large), **zipped).status_code == 413
    assert post(rollout, PATHS[0], body(), **zipped).status_code == 400
    assert post(rollout, PATHS[0], gzip.compress(body()), **zipped).status_code == 200


@pytest.mark.parametrize(("known", "status"), [(False, b"401"), (True, b"413")])
def test_the_key_and_the_length_are_checked_before_the_body_is_read(served, known, status):
    rollout = served.client.start_rollout()
    url, key = httpx.URL(rollout.openai_base_url), rollout.api_key if known else "é"
    head = f"POST {PATHS[0]} HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\nContent-Length: {2**30}"
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize(
    "rest",
    [
        "x-api-key: {key}\x01\r\n\r\n",
        "x-api-key: {key}" + " x" * 9000 + "\r\n\r\n",
        "x-api-key: {key}\r\nTransfer-Encoding: chunked\r\n\r\nthe prompt\r\n",
    ],
    ids=["stray byte", "long header", "not chunked"],
)
def test_a_request_that_is_not_valid_http_is_not_quoted_in_the_log(served, caplog, rest):
    rollout = served.client.start_rollout()
    url, key = httpx.URL(rollout.openai_base_url), rollout.api_key
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(
            f"POST {PATHS[0]} HTTP/1.1\r\nHost: x\r\n{rest.format(key=key)}".encode()
        )
        assert connection.recv(100).split()[1] == b"400"
    assert "Error handling request" in caplog.text
    assert key[:40] not in caplog.text
    assert "the prompt" not in caplog.text


@pytest.mark.parametrize("kind", AGENTS)
def test_a_history_far_past_the_window_goes_on_under_a_strategy(served, kind):
    strategy = {"trigger": {"every_calls": 1}, "steps": [{"drop_turns": {"keep": 1}}]}
    agent = kind(served.client.start_rollout(strategy=strategy, refuse_rewrites=True))
    for turn in range(14):
        served.engine.say(said("", str(turn)))
        agent.step('"]},\\' + "-" * 100_000)
    assert len(json.dumps(agent.history[:-2])) > 2**20
    assert sum(calls for _, calls in shape(finished(served, agent.rollout))) == 14


def test_a_call_does_not_hold_its_parsed_history_while_it_generates(served, threads):
    agent = OpenAIAgent(served.client.start_rollout(), task="Held?")
    agent.step()
    agent.tell("More.")
    slow = served.engine.say(Say(said(), hold=threading.Event()))
    asking = threads.submit(agent.step)
    assert slow.started.wait(30)
    lists = [one for one in gc.get_objects() if type(one) is list]
    held = [item for one in lists for item in one if type(item) is Said]
    slow.hold.set()
    asking.result()
    assert "Held?" not in str(held)


def test_bodies_being_read_are_bounded_and_one_rollout_cannot_take_all_the_room(start, monkeypatch):
    taken, take = [], Bodies._take
    monkeypatch.setattr(Bodies, "_take", lambda *given: (take(*given), taken.append(given[-1])))
    client = start(http_port=0, limits={"message_bytes": 50_000, "bytes_waiting": 20_000}).client
    greedy, second, other = (client.start_rollout() for _ in range(3))

    def unfinished(rollout, size):
        url = httpx.URL(rollout.openai_base_url)
        head = f"POST {PATHS[0]} HTTP/1.1\r\nHost: x\r\nx-api-key: {rollout.api_key}\r\n"
        connection, before = socket.create_connection((url.host, url.port), timeout=30), sum(taken)
        connection.sendall(f"{head}Content-Length: 50000\r\n\r\n{' ' * size}".encode())
        # Or the next request could overtake this one while its key is looked up.
        wait_until(lambda: sum(taken) == before + size)
        return connection

    def status(rollout):
        return post(rollout, PATHS[2], body(HELLO + b" " * 10_000)).status_code

    with unfinished(greedy, 45_000):
        assert (status(other), status(greedy)) == (200, 503)
        with unfinished(second, 20_000):
            assert status(other) == 503
    wait_until(lambda: status(greedy) == 200)


def test_splitting_agrees_with_a_parser(monkeypatch):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(['"', "\\", "[", "}", ",", "é", '"messages":['], k=9))

    for _ in range(200):
        monkeypatch.setattr(splitting, "_STRIDE", rng.randint(1, 40))
        messages = [user([text(), {text(): []}]) for _ in range(rng.randint(1, 4))]
        fields = [("messages", messages), (text(), [text()]), ("x", {"messages": [1, 2]})]
        whole = dict(rng.sample(fields, 3))
        encoded = json.dumps(whole, indent=rng.choice([None, 1])).encode()
        rest, starts, _ = splitting.split(bytearray(encoded))
        assert json.loads(rest) == whole | {"messages": []}
        assert [json.loads(encoded[a : b - 1]) for a, b in pairwise(starts)] == messages
