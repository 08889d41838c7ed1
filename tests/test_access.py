"""The token and TLS."""

import json
import ssl
from urllib.request import Request, urlopen

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from compaction import Client, InvalidRequestError, UnauthenticatedError, UnavailableError
from compaction.api.grpc import SERVICE
from tests.support import tls
from tests.support.stack import user

TOKEN = "a-token-of-enough-length"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@pytest.fixture(autouse=True)
def no_access_from_the_environment(monkeypatch):
    monkeypatch.delenv("COMPACTION_TOKEN", raising=False)
    monkeypatch.delenv("COMPACTION_TLS", raising=False)


def test_without_the_token_no_rpc_but_health_answers(start):
    stack = start(token=TOKEN, http_port=0)
    with Client(stack.address, token=TOKEN) as client:
        key = client.start_rollout("r").api_key
    routes = [REFLECTION, *(f"/{SERVICE.full_name}/{rpc.name}" for rpc in SERVICE.methods)]
    assert len(routes) > 8
    wrong = [f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN, "Bearer ", f"Bearer {key}"]
    with grpc.insecure_channel(stack.address) as channel:
        for metadata in [(), *((("authorization", value),) for value in wrong)]:
            for route in routes:
                with pytest.raises(grpc.RpcError) as refusal:
                    list(channel.stream_stream(route)(iter([b""]), metadata=metadata))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
                assert TOKEN not in refusal.value.details()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_the_sdk_takes_the_token_from_the_environment(start, monkeypatch):
    stack = start(token=TOKEN)
    with Client(stack.address) as client, pytest.raises(UnauthenticatedError, match="_TOKEN"):
        client.start_rollout()
    monkeypatch.setenv("COMPACTION_TOKEN", f"{TOKEN}\n")
    with Client(stack.address) as client:
        client.start_rollout().finish(reward=1)
        assert [trace.reward for trace in client.list_traces()] == [1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"host": "::"}, "needs a token"),
        ({"token": "short"}, "at least 16"),
        ({"tls_key": "key.pem"}, "needs both"),
        ({"tls_key": "key.pem", "tls_certificate": "missing.pem"}, "Cannot load"),
    ],
)
def test_a_config_that_would_be_unsafe_is_refused_before_listening(start, settings, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        start(**settings)


def test_tls_covers_grpc_and_http(start, tmp_path):
    certificate, key = map(str, tls.certificate(tmp_path))
    stack = start(tls_key=key, tls_certificate=certificate, http_port=0)

    for untrusting in (False, True):
        client = Client(stack.address, tls=untrusting, retry_seconds=0)
        with client, pytest.raises(UnavailableError):
            client.start_rollout()
    with Client(stack.address, tls=certificate) as client:
        rollout = client.start_rollout()
    assert rollout.openai_base_url.startswith("https://")
    request = Request(
        f"{rollout.openai_base_url}/chat/completions",
        json.dumps({"model": "m", "messages": [user("Hi.")]}).encode(),
        {"Authorization": f"Bearer {rollout.api_key}", "Content-Type": "application/json"},
    )
    with urlopen(request, context=ssl.create_default_context(cafile=certificate)) as response:
        assert json.load(response)["choices"][0]["message"]["content"] == "Fine."
