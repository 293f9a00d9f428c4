"""One gateway process: HTTP and gRPC on one event loop, on ports that other gateways may share."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from typing import Self

import uvicorn
import uvloop

from kvferry.chat.codec import ChatCodec
from kvferry.core.config import ClusterInfo
from kvferry.core.fair_executor import FairExecutor
from kvferry.gateway.admission import AdmissionController
from kvferry.gateway.auth.access import AccessControl
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.grpc.server import start_grpc_server
from kvferry.gateway.http.app import create_app
from kvferry.gateway.http.connection import BoundedHttpProtocol
from kvferry.gateway.observability.observer import GatewayObserver
from kvferry.gateway.service import ChatService
from kvferry.gateway.storage import GatewayStorage
from kvferry.router.router import Router

_SHUTDOWN_GRACE_S = 1  # Lets clients read the error that terminates their stream.
_BACKLOG = 4096
_THREADS_PER_TENANT = 4
_KEEP_ALIVE_S = 75  # Exceeds the idle timeout of clients and proxies, so that they close first.


class Gateway:
    """Serves inside `async with`. `port` is the bound HTTP port, which matters if `config.port` is 0."""

    def __init__(self, config: GatewayConfig, info: ClusterInfo, codec: ChatCodec | None = None) -> None:
        config.check_access()
        self.config = config
        codec = codec or ChatCodec(config.model_path)
        observer, admission = GatewayObserver(config, info), AdmissionController(config)
        self.service = ChatService(config, codec, info, observer, admission)
        self._store = GatewayStorage(info.redis_url, config)

    async def __aenter__(self) -> Self:
        # Tokenization, templates and large replies run on the default executor.
        asyncio.get_running_loop().set_default_executor(FairExecutor(_THREADS_PER_TENANT, "gateway"))
        access = AccessControl(self.config)
        async with AsyncExitStack() as stack:
            stack.callback(self.service.admission.close)
            stack.push_async_callback(self._store.close)
            stack.push_async_callback(self.service.segment_cache.close)
            stack.push_async_callback(self.service.observer.close)
            stack.push_async_callback(self.service.router.close)
            await self.service.router.start()
            await stack.enter_async_context(self.service.adapters)
            self._start_http(access, stack)
            if self.config.grpc_port is not None:
                grpc_server = await start_grpc_server(self.service, access, self.config)
                stack.push_async_callback(grpc_server.stop, _SHUTDOWN_GRACE_S)
            # The router is also closed first, so that each in-flight response ends with a descriptive error.
            stack.push_async_callback(self.service.router.close)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def drain(self) -> None:
        """Fail readiness checks, and wait up to `drain_timeout_s` for in-flight requests."""
        await self.service.admission.drain(self.config.drain_timeout_s)
        await self.service.observer.wait_for_final_energy_reading()

    def _start_http(self, access: AccessControl, stack: AsyncExitStack) -> None:
        listener = stack.enter_context(self.config.bind_socket(self.config.port, "--port", shared=True))
        # Accepted sockets inherit TCP_NODELAY. Without it, a body can be delayed 40 ms after its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = listener.getsockname()[1]
        settings = uvicorn.Config(
            create_app(self.config, access, self.service, self._store),
            http=BoundedHttpProtocol,
            backlog=_BACKLOG,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        settings.load()
        settings.ssl = self.config.create_tls_context()
        server = _HttpServer(settings)
        server_task = asyncio.create_task(server.serve([listener]))

        async def stop() -> None:
            server.should_exit = True
            await server_task

        stack.push_async_callback(stop)


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> nullcontext[None]:  # type: ignore[override]
        """Leave signal handling to `run_gateway`, which also stops gRPC and the router."""
        return nullcontext()


def run_gateway(
    config: GatewayConfig,
    get_info: Callable[[], ClusterInfo],
    on_ready: Callable[[], object] = lambda: None,
    on_router: Callable[[Router], object] = lambda router: None,
) -> None:
    """Serve until SIGINT, or until the drain that SIGTERM starts has finished.

    Raises `StartupError`. `get_info` may block until the workers are ready.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # The default of 1,024 is too low.
    codec = ChatCodec(config.model_path)
    info = get_info()

    async def serve() -> None:
        terminated, stop = asyncio.Event(), asyncio.Event()
        for signal_number, event in ((signal.SIGTERM, terminated), (signal.SIGINT, stop)):
            asyncio.get_running_loop().add_signal_handler(signal_number, event.set)

        async def drain(gateway: Gateway) -> None:
            await terminated.wait()
            await gateway.drain()
            stop.set()

        async with Gateway(config, info, codec) as gateway:
            drain_task = asyncio.create_task(drain(gateway))
            gc.freeze()  # Full collections would otherwise traverse all start-up objects and stall streams.
            on_router(gateway.service.router)
            on_ready()
            await stop.wait()
            drain_task.cancel()

    uvloop.run(serve())
