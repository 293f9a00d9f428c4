import pytest

from tests.support.grpc_api import api, shared_api  # noqa: F401
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def directory(tmp_path_factory):
    """Use YaRN, whose scaling of the rotary embedding a position shift must not apply twice."""
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
    return save_tiny_model(
        tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=4, rope_parameters=rope
    )
