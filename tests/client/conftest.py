from tests.support.grpc_api import api, shared_api  # noqa: F401
