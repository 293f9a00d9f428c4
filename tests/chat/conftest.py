import pytest

from tests.support.chat_models import FORMATS, make_cached_model_factory


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    return make_cached_model_factory(tmp_path_factory)


@pytest.fixture
def model(make_model):
    return make_model("hermes")


@pytest.fixture(params=FORMATS)
def tool_format(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["tag tokens", "spelled tags"])
def format_model(request, make_model, tool_format):
    return make_model(tool_format, tags=request.param)
