"""The token route on a real AsyncLLM, and the data made from what it samples."""

import asyncio
import json
import socket
from contextlib import closing, contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from compaction import Client
from compaction.embedded import serve
from compaction.training.nemo_rl import train_data
from tests.integration.test_real_vllm import ENVIRONMENT, check_the_main_job
from tests.integration.trainers.my_task import make_agent
from tests.support.environments import environment
from tests.support.forcing import TOLERANCE, worst_error
from tests.support.models import SMOL
from tests.support.stack import user, wait_until
from tests.support.trainers import SDK, job, vllm_packages

pytestmark = pytest.mark.timeout(900)
ROUTE = "/inference/v1/generate"


def get(url):
    with suppress(OSError), urlopen(url) as reply:
        return json.load(reply)


@contextmanager
def worker(folder, **settings):
    python = environment("worker", SDK) / "python"
    # It is bound now, because another process could take a free port while vLLM starts.
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
    options = {"env": ENVIRONMENT, "path": [vllm_packages()], "pass_fds": [descriptor]}
    arguments = descriptor, json.dumps(settings)
    with listener, job(python, "worker_job.py", folder, *arguments, **options) as process:
        wait_until(lambda: process.poll() is not None or get(f"{url}/v1/models"), 600)
        assert process.poll() is None
        yield url


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with worker(tmp_path_factory.mktemp("worker"), model=SMOL) as url:
        yield url


def test_a_worker_with_the_route_is_an_exact_engine(url, tmp_path):
    with (
        serve(model=SMOL, engines=[f"{url}/v1"], store=str(tmp_path / "a"), port=0) as address,
        Client(address) as client,
    ):
        check_the_main_job(client)


def test_a_group_becomes_train_data(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sampling, task = {"temperature": 0.7, "top_k": None}, {"prompt": [user("Name a fruit.")]}
    with closing(make_agent(SMOL)) as agent:
        group = asyncio.run(agent.play_group([f"{url}/v1"], task, sampling, 2))
    data = train_data([group], sampling=sampling)
    assert data["advantages"].sum(1).div(data["token_mask"].sum(1)).tolist() == [0.5] * 3 + [-0.5]
    for row, length in enumerate(data["input_lengths"]):
        names = "input_ids", "token_mask", "generation_logprobs"
        arrays = [data[name][row, :length].numpy() for name in names]
        assert worst_error(*arrays, lambda scores: scores / 0.7) < TOLERANCE


def body(model=SMOL, token_ids=(100,), image=None, **settings):
    fields = {"model": model, "token_ids": token_ids, "sampling_params": {"logprobs": 0} | settings}
    parts = [{"type": "image_url", "url": image}] if image else None
    return json.dumps(fields | {"content_parts": parts}).encode()


@pytest.mark.parametrize(
    "wrong",
    [
        b"{",
        b"{}",
        body(model="adapter"),
        body(temperature=-1),
        body(token_ids=[1] * 5000),
        body(image="a.png"),
        body(image="data:image/png;base64,AAAA"),
    ],
)
def test_a_bad_request_gets_a_400(url, wrong):
    with pytest.raises(HTTPError, match="400"):
        urlopen(url + ROUTE, wrong)


def test_hanging_up_aborts_the_generation(url):
    endless = body(max_tokens=4000, ignore_eos=True)
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(endless)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        connection.sendall(head.encode() + endless)
        wait_until(lambda: get(f"{url}/running") == 1)
    wait_until(lambda: get(f"{url}/running") == 0)
