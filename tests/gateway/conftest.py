import pytest
import pytest_asyncio

from tests.support.gateway import run_scripted_gateway
from tests.support.redis_server import RedisServer


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_api():
    with RedisServer() as redis:
        cluster = {"redis_url": redis.url, "prefill": 1, "prefill_at": "remote", "max_model_len": 4096}
        async with run_scripted_gateway(cluster=cluster) as api:
            yield api


@pytest.fixture
def api(shared_api):
    """Return the module's shared gateway. Its tests must set `loop_scope="module"`."""
    shared_api.reset()
    return shared_api
