"""Endpoints for health, metrics, models, cluster status and receipts."""

from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from kvferry.core.errors import RequestError
from kvferry.gateway.auth.access import make_admin_required_error
from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.http.call import CallContext, JsonObject, Operation
from kvferry.gateway.service import ChatService
from kvferry.gateway.storage.adapter_table import AdapterEntry
from kvferry.receipts.receipt import Receipt

OPEN_PATHS = ("/health", "/ready")  # Probes send no API key and an arbitrary Host header.
_LAYOUT_FIELDS = ("run_id", "ready", "prefill_at", "block_size", "max_model_len")


async def get_health(call: CallContext) -> JsonObject:
    """Return 200 while this gateway runs. Requires no API key."""
    return {"status": "ok"}


async def get_readiness(call: CallContext) -> JsonObject:
    """Return 200 if a request can be served, and 503 otherwise. Requires no API key."""
    if not call.service.is_ready:
        draining = call.service.admission.is_draining
        cause = "The server is shutting down." if draining else "No decode worker is running."
        raise RequestError(cause, status=503, code="unavailable")
    return {"status": "ready"}


async def get_metrics(call: CallContext) -> Response:
    """Return Prometheus metrics, summed over all gateways. With several tenants, only for admins."""
    if not call.can_view_load:
        raise make_admin_required_error()
    text = call.service.metrics.render(call.service.get_cluster_status())
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _format_model(service: ChatService, name: str, adapter: AdapterEntry | None) -> JsonObject:
    max_model_len, created = service.max_model_len, adapter.created if adapter else service.created
    openai = {"object": "model", "created": created, "owned_by": "kvferry", "max_model_len": max_model_len}
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": max_model_len,
    }
    return {"id": name, "parent": service.model_name if adapter else None, **openai, **anthropic}


async def list_models(call: CallContext) -> JsonObject:
    """List the served model and its adapters, in a format that OpenAI and Anthropic clients both parse."""
    models = [(call.service.model_name, None), *(await call.service.adapters.list_adapters()).items()]
    return {
        "object": "list",
        "data": [_format_model(call.service, *model) for model in models],
        "has_more": False,
    }


async def get_model(call: CallContext) -> JsonObject:
    """Return the served model or an adapter by name."""
    service, name = call.service, call.http.path_params["model"] or call.service.model_name
    await service.resolve_model(name)
    return _format_model(service, name, await service.adapters.find_adapter(name))


async def _sum_totals(service: ChatService) -> JsonObject:
    totals = await service.observer.receipt_store.get_totals(
        [tenant["name"] for tenant in service.admission.get_tenant_status()]
    )
    return {name: sum(tenant_totals[name] for tenant_totals in totals) for name in totals[0]}


async def get_cluster_status(call: CallContext) -> JsonObject:
    """Return the workers and the caller's totals and receipts. Admins also get load and cluster totals."""
    status = call.service.get_cluster_status()
    if call.can_view_load:
        status["cluster_totals"] = await _sum_totals(call.service)
    else:
        workers = [{name: worker[name] for name in ("id", "role", "alive")} for worker in status["workers"]]
        status = {name: status[name] for name in _LAYOUT_FIELDS} | {"workers": workers}
    return status | await call.service.observer.receipt_store.get_summary(call.tenant)


async def list_tenants(call: CallContext) -> JsonObject:
    """List every tenant's limits, running requests and totals. Requires an admin key."""
    tenants = call.service.admission.get_tenant_status()
    totals = await call.service.observer.receipt_store.get_totals([tenant["name"] for tenant in tenants])
    for tenant, tenant_totals in zip(tenants, totals, strict=True):
        tenant["totals"] = tenant_totals
    return {"object": "list", "data": tenants}


async def get_receipt(call: CallContext) -> Receipt:
    """Return the receipt of one of the caller's responses. `wait=true` waits up to 3 s until it is final."""
    if (wait := call.http.query_params.get("wait", "false").lower()) not in ("true", "false", "1", "0"):
        raise RequestError("`wait` must be true or false.", param="wait")
    response_id = call.http.path_params["response_id"]
    return await call.service.observer.get_receipt(response_id, call.tenant, wait in ("true", "1"))


class OutcomeRequest(RequestBody, kw_only=True):
    task_id: str
    accepted: bool
    verifier: str


async def report_outcome(call: CallContext, body: OutcomeRequest) -> OutcomeRequest:
    """Report whether a verifier accepted the task named in `X-Task-Id`. The last report applies."""
    await call.service.observer.record_task_outcome(call.tenant, body.task_id, body.accepted, body.verifier)
    return body


OPERATIONS = [
    Operation("GET", "/v1/models", list_models, access="tenant"),
    Operation("GET", "/v1/models/{model:path}", get_model, access="tenant"),
    Operation("GET", "/v1/cluster", get_cluster_status, access="tenant", operation_id="cluster"),
    Operation("GET", "/v1/receipts/{response_id}", get_receipt, query=("wait",), access="tenant"),
    Operation("POST", "/v1/outcomes", report_outcome, OutcomeRequest),
    Operation("GET", "/v1/tenants", list_tenants, access="admin"),
    Operation("GET", "/health", get_health, access="tenant", operation_id="health"),
    Operation("GET", "/ready", get_readiness, access="tenant", operation_id="ready"),
    Operation(
        "GET", "/metrics", get_metrics, replies=("text/plain",), access="tenant", operation_id="metrics"
    ),
]
