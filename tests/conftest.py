import gc
import os
import re
import shutil
import sys

import pytest

from tests.support.redis_server import RedisServer

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
)
os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # Otherwise torch slows down when cores are shared.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if not shutil.which("nvidia-smi"):  # Triton reads this on import
    os.environ["TRITON_INTERPRET"] = "1"


def get_xdist_group(item):
    """Return the scheduling order and the name of the group of tests that one pytest worker runs in turn."""
    if item.path.parent.name in ("cluster", "deploy") or item.path.name == "test_cluster.py":
        return 0, "clusters"
    module_name = f"{item.path.parent.name}.{item.path.stem}"
    if item.get_closest_marker("long_running"):
        return 1, re.sub(r"\W", "_", f"{module_name}.{item.name}")
    return 2, module_name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest groups start first, so that the pytest workers finish at about the same time."""
    items.sort(key=lambda item: get_xdist_group(item)[0])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_xdist_group(item)[1]))


@pytest.fixture(autouse=True)
def _free_gpu_memory():
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def redis_server():
    """It has `url`, `stop()` and `start()`."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
