import pytest

from tests.support.tiny_models import load_reference_model, save_tiny_model


@pytest.fixture(scope="package")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="package")
def reference(directory):
    return load_reference_model(directory)
