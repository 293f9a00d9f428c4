import pytest

from tests.support.server import MODEL_NAME, ServerProcess, filter_running


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One real cluster, shared by every test that leaves it running."""
    flags = "--dtype", "float32", "--prefill-at", "remote", "--max-num-batched-tokens", 256
    with ServerProcess(tmp_path_factory.mktemp("cluster"), MODEL_NAME, *flags) as server:
        yield server.wait_until_ready()
        assert server.stop() == 0
        assert not filter_running(server.list_processes())
