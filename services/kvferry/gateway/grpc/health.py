"""The standard gRPC health service. SERVING is equivalent to status 200 from `/ready`."""

import asyncio
from collections.abc import AsyncIterator, Collection

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from kvferry.gateway.grpc.status import Context
from kvferry.gateway.service import ChatService

_WATCH_INTERVAL_S = 0.25


class HealthService(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, service: ChatService, names: Collection[str]) -> None:
        self._service = service
        self._names = {"", *names}

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service.")
        return self._get_status(request)

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        last_status = None
        while True:
            if (status := self._get_status(request)) != last_status:
                yield (last_status := status)
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _get_status(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._names:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._service.is_ready else "NOT_SERVING")
