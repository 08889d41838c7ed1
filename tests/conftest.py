import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, lru_cache

import pytest

from compaction.chat import model as chat_model
from tests.support.engine import ScriptedEngine
from tests.support.models import SMOL, Model
from tests.support.postgres import Postgres
from tests.support.stack import running

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Ray reads this when it is imported, and otherwise looks up an outside route.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Loading a tokenizer is most of a server's start, and it never changes, so servers share them.
chat_model.Tokenizer = lru_cache(8)(chat_model.Tokenizer)


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="keep the stores in PostgreSQL")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--postgres"):
        items[:] = [item for item in items if "new_store" in item.fixturenames]


def pytest_collection_finish():
    # As in `compaction serve`. Or each full collection walks torch and transformers, and stalls
    # the servers in this process for long enough to overrun a test's timeouts.
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres(fsync="off") as server:  # No test cuts the power.
        yield server


@pytest.fixture(scope="session")
def new_store(request, tmp_path_factory):
    """Makes an empty store. With --postgres, only the tests that use this are run."""
    if request.config.getoption("--postgres"):
        return request.getfixturevalue("postgres").database
    return lambda: str(tmp_path_factory.mktemp("store") / "test.db")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @cache
    def model(like, base=SMOL):
        return Model(tmp_path_factory.mktemp(like), like, base=base)

    return model


@pytest.fixture
def start(models, new_store):
    """Starts a server of the test's own, on a model or the name of a template."""
    with ExitStack() as stack:

        def start(model="qwen3", engine=None, **settings):
            model = models(model) if isinstance(model, str) else model
            scripted = stack.enter_context(ScriptedEngine(model, **engine or {}))
            return stack.enter_context(running(model, scripted, new_store(), **settings))

        yield start


@pytest.fixture(scope="module")
def shared_qwen(models, new_store):
    model = models("qwen3")
    with ScriptedEngine(model) as engine, running(model, engine, new_store()) as stack:
        yield stack


@pytest.fixture
def qwen(shared_qwen):
    """A server with default settings on Qwen3's template, and no finished rollouts."""
    shared_qwen.engine.script.clear()
    shared_qwen.engine.log.clear()
    shared_qwen.client.delete_rollouts(finished_before=float("inf"))
    return shared_qwen


@pytest.fixture(scope="module")
def shared_http(models, new_store):
    model, store = models("qwen3"), new_store()
    with ScriptedEngine(model) as engine, running(model, engine, store, http_port=0) as stack:
        yield stack


@pytest.fixture
def served(shared_http):
    """A server on Qwen3's template, with the HTTP endpoints."""
    shared_http.engine.script.clear()
    shared_http.engine.log.clear()
    return shared_http


@pytest.fixture
def threads():
    yield (pool := ThreadPoolExecutor(16))
    pool.shutdown(wait=False)  # After a failure, a thread may wait on a server that stops later.
