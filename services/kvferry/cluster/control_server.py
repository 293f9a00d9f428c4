"""The supervisor's control server: it publishes the membership to gateways and collects their reports."""

import asyncio
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from kvferry.cluster.hub import ModelSource
from kvferry.core import rpc
from kvferry.core.config import Address, ClusterInfo
from kvferry.core.errors import StartupError
from kvferry.core.messages import WorkerStats

_REPORT_TIMEOUT_S = 2.0
_DRAIN_POLL_S = 0.2


class ControlEndpoint(Struct, frozen=True):
    """A gateway's start-up parameters. `secret` and `redis_url` never cross the control connection."""

    address: Address
    secret: bytes
    redis_url: str | None
    source: ModelSource | None = None  # Set for a `--join` gateway, which downloads the model's files.


class Membership(Struct, tag="Roster"):
    info: ClusterInfo
    tokenizer: bytes  # The tokenizer's digest. During an upgrade, the supervisor may serve another model.
    source: ModelSource | None = None  # Pinned to the supervisor's commit.


class ReportRequest(Struct, tag="Ask"):
    """Requests a `GatewayReport`. A gateway applies every earlier `Membership` before it replies."""

    latencies: bool


class LatencySamples(Struct):
    """One value for each sequence, covering the time since the previous request."""

    first_token_s: list[float] = []
    waiting_s: list[float] = []  # Of the sequences that have no first token yet.
    token_gap_s: list[float] = []  # Each sequence's mean inter-token latency.


class GatewayReport(Struct):
    engaged: set[str]  # Ids of the workers that this gateway's requests use.
    loads: dict[str, WorkerStats]
    latencies: LatencySamples


class ControlServer:
    def __init__(self, tokenizer: bytes, source: ModelSource | None = None) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._membership: Membership | None = None
        self._gateways: dict[rpc.RpcChannel, deque[asyncio.Future[GatewayReport]]] = {}

    async def listen(self, address: Address, secret: bytes) -> Address:
        try:
            self._server, address = await rpc.listen(address[0], secret, self._serve_gateway, address[1])
        except OSError as error:
            raise StartupError(f"Cannot use --control-port {address[1]}: {error}") from error
        return address

    def publish_membership(self, info: ClusterInfo) -> None:
        self._membership = Membership(
            replace(info, secret=b"", redis_url=None), self._tokenizer, self._source
        )
        for channel in self._gateways:
            channel.send(self._membership)

    async def collect_reports(self, latencies: bool = False) -> list[GatewayReport | None]:
        """Return each gateway's report, or None for a gateway that does not reply in time."""
        replies: list[asyncio.Future[GatewayReport]] = []
        for channel, pending_replies in self._gateways.items():
            replies.append(asyncio.get_running_loop().create_future())
            pending_replies.append(replies[-1])
            channel.send(ReportRequest(latencies))
        if replies:
            await asyncio.wait(replies, timeout=_REPORT_TIMEOUT_S)
        return [reply.result() if reply.done() else None for reply in replies]

    async def wait_until_unused(self, workers: set[str], timeout_s: float) -> None:
        """Wait until no gateway uses `workers`. The caller must first publish them as draining."""
        deadline = asyncio.get_running_loop().time() + timeout_s
        while asyncio.get_running_loop().time() < deadline:
            if all(report and workers.isdisjoint(report.engaged) for report in await self.collect_reports()):
                return
            await asyncio.sleep(_DRAIN_POLL_S)

    async def _serve_gateway(self, channel: rpc.RpcChannel) -> None:
        pending_replies = self._gateways[channel] = deque()
        if self._membership:
            channel.send(self._membership)
        try:
            async for report in channel.iter_messages(GatewayReport):
                pending_replies.popleft().set_result(report)
        finally:
            del self._gateways[channel]
