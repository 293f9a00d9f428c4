"""Admission control: enforces the cluster's capacity and each tenant's limits."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import asdict

from kvferry.core.errors import RequestError
from kvferry.core.fair_executor import current_tenant
from kvferry.core.messages import DEFAULT_TENANT
from kvferry.gateway.auth.tenants import Tenant
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.counters import SharedCounters, SharedGauge, SharedTokenBucket

MAX_HELD_BYTES = 4 << 30  # Total for the bodies, prompts, logit biases and grammars of in-flight requests.
# Capacity above this fraction is reserved for tenants that use less than their fair share.
_UNRESERVED_FRACTION = 0.75
_RETRY_AFTER_S = 1.0


class RateLimitError(RequestError):
    """A rejection that tells the client to retry after `retry_after_s` seconds."""

    def __init__(
        self, message: str, code: str, retry_after_s: float = _RETRY_AFTER_S, status: int = 429
    ) -> None:
        self.retry_after_s, self.retry_after_ms = math.ceil(retry_after_s), math.ceil(retry_after_s * 1000)
        super().__init__(f"{message} Try again in {self.retry_after_s} s.", status=status, code=code)


@dataclass(slots=True)
class _ResourceQuota:
    """Tracks one tenant's usage of a resource whose cluster-wide total is limited to `capacity`."""

    description: str
    tenant_usage: SharedGauge
    total_usage: SharedGauge
    capacity: int
    fair_share: float
    limit: int | None = None

    def acquire(self, amount: int) -> None:
        tenant_total, cluster_total = (
            self.tenant_usage.get_total() + amount,
            self.total_usage.get_total() + amount,
        )
        if self.limit and tenant_total > self.limit:
            message = f"This tenant may have {self.limit} {self.description} at once."
            raise RateLimitError(message, "rate_limit_exceeded")
        if cluster_total > self.capacity or (
            cluster_total > self.capacity * _UNRESERVED_FRACTION and tenant_total > self.fair_share
        ):
            raise RateLimitError(f"The server has too many {self.description} in progress.", "overloaded")
        self.add(amount)

    def add(self, amount: int) -> None:
        self.tenant_usage.add(amount)
        self.total_usage.add(amount)


@dataclass(slots=True)
class _TenantState:
    tenant: Tenant
    running: _ResourceQuota
    held_bytes: _ResourceQuota
    request_bucket: SharedTokenBucket | None
    token_bucket: SharedTokenBucket | None
    best_priority: int | None
    scheduling_tenant: str


class AdmissionPermit:
    """Holds one request's reserved sequences and bytes until its `with` block exits."""

    def __init__(self, state: _TenantState, open_permits: set["AdmissionPermit"]) -> None:
        state.running.acquire(1)
        self.tenant = state.tenant.name
        self.scheduling_tenant = state.scheduling_tenant  # The tenant name that worker schedulers use.
        self._tenant_state, self._open_permits = state, open_permits
        self._num_sequences, self._num_bytes = 1, 0
        open_permits.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_permits.remove(self)
        self._tenant_state.running.add(-self._num_sequences)
        self._tenant_state.held_bytes.add(-self._num_bytes)

    def reserve_bytes(self, count: int) -> None:
        self._tenant_state.held_bytes.acquire(count)
        self._num_bytes += count

    def reserve_sequences(self, count: int) -> None:
        """Grow the reservation to `count` sequences. Each one counts as a concurrent request."""
        running = self._tenant_state.running
        if count > (max_sequences := min(running.limit or running.capacity, running.capacity)):
            message = f"Each choice counts as a request, and this tenant may have {max_sequences} at once."
            raise RequestError(message, param="n")
        if count > self._num_sequences:
            running.acquire(count - self._num_sequences)
            self._num_sequences = count

    def check_token_rate(self) -> None:
        _check_rate_limit(self._tenant_state.token_bucket, "tokens")

    def consume_tokens(self, count: int) -> None:
        if self._tenant_state.token_bucket:
            self._tenant_state.token_bucket.add(count)

    def clamp_priority(self, priority: int) -> int:
        best_priority = self._tenant_state.best_priority
        return priority if best_priority is None else max(priority, best_priority)


def _check_rate_limit(bucket: SharedTokenBucket | None, unit: str) -> None:
    if bucket and (wait_s := bucket.get_wait_time_s()):
        message = f"This tenant has used its {bucket.per_minute} {unit} per minute."
        raise RateLimitError(message, "rate_limit_exceeded", wait_s)


class AdmissionController:
    """Admits or rejects each request without queueing it, which bounds every downstream queue."""

    def __init__(self, config: GatewayConfig) -> None:
        self.is_draining = False
        self._open_permits: set[AdmissionPermit] = set()
        self._tenant_states: dict[str, _TenantState] = {}
        tenants = config.tenants or (Tenant(name=""),)
        self._counters = counters = SharedCounters(config.metrics_dir, 2 + 4 * len(tenants))
        running, held_bytes = counters.create_gauge(), counters.create_gauge()

        def create_quota(
            description: str, total_usage: SharedGauge, capacity: int, limit: int | None = None
        ) -> _ResourceQuota:
            return _ResourceQuota(
                description, counters.create_gauge(), total_usage, capacity, capacity / len(tenants), limit
            )

        for tenant in tenants:
            tenant_limits = {
                name: value for name, value in asdict(tenant.limits).items() if value is not None
            }
            limits = asdict(config.limits) | tenant_limits
            requests, tokens = limits["requests_per_minute"], limits["tokens_per_minute"]
            self._tenant_states[tenant.name] = _TenantState(
                tenant,
                create_quota(
                    "requests", running, config.max_concurrent_requests, limits["max_concurrent_requests"]
                ),
                create_quota("bytes of requests", held_bytes, MAX_HELD_BYTES),
                counters.create_token_bucket(requests) if requests else None,
                counters.create_token_bucket(tokens) if tokens else None,
                tenant_limits.get("best_priority"),
                tenant.name if len(tenants) > 1 else DEFAULT_TENANT,
            )

    def admit(self, tenant: str) -> AdmissionPermit:
        """Admit or reject a request. The calling task's later thread-pool jobs are charged to `tenant`."""
        if self.is_draining:
            raise RateLimitError("The server is shutting down.", "unavailable", status=503)
        state = self._tenant_states[tenant]
        _check_rate_limit(state.request_bucket, "requests")
        permit = AdmissionPermit(state, self._open_permits)
        if state.request_bucket:
            state.request_bucket.add(1)
        current_tenant.set(tenant)
        return permit

    async def drain(self, timeout_s: float) -> None:
        """Reject new requests, and wait up to `timeout_s` for this process's in-flight requests."""
        self.is_draining = True
        deadline = asyncio.get_running_loop().time() + timeout_s
        while self._open_permits and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)

    def get_tenant_status(self) -> list[dict[str, Any]]:
        """Return each tenant's limits and its number of running requests."""
        return [
            {
                "name": name,
                "admin": state.tenant.admin,
                "running": int(state.running.tenant_usage.get_total()),
                "max_concurrent_requests": state.running.limit,
                "requests_per_minute": state.request_bucket and state.request_bucket.per_minute,
                "tokens_per_minute": state.token_bucket and state.token_bucket.per_minute,
            }
            for name, state in self._tenant_states.items()
        ]

    def close(self) -> None:
        self._counters.close()
