"""The ASGI application: authentication, routing and error responses."""

from urllib.parse import unquote

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from kvferry.core.errors import RequestError
from kvferry.gateway.auth.access import AccessControl, make_admin_required_error, parse_bearer_token
from kvferry.gateway.auth.tenants import Tenant
from kvferry.gateway.caller import set_call_context
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.errors import to_request_error
from kvferry.gateway.http import (
    adapters,
    chat,
    completions,
    console,
    conversations,
    embeddings,
    messages,
    openapi,
    responses,
    status,
    tokens,
)
from kvferry.gateway.http.body import RequestBody, read_body
from kvferry.gateway.http.call import CallContext, Operation
from kvferry.gateway.http.errors import format_anthropic_error, format_openai_error
from kvferry.gateway.http.responder import HttpResponder
from kvferry.gateway.service import ChatService
from kvferry.gateway.storage import GatewayStorage

_PROBE_TENANT = Tenant(name="")
_OPEN_PATHS = {*status.OPEN_PATHS, *console.OPEN_PATHS, *openapi.OPEN_PATHS}
_API_MODULES = (chat, completions, embeddings, responses, conversations, messages, tokens, adapters, status)
OPERATIONS: list[Operation] = [operation for api in _API_MODULES for operation in api.OPERATIONS]
OPERATIONS += openapi.create_docs_operations(tuple(OPERATIONS)) + console.OPERATIONS
_ROUTES = [(compile_path(operation.path)[0], operation) for operation in OPERATIONS]


def _match_route(scope: Scope) -> Operation:
    # The raw path is matched, so that an id may contain a percent-encoded slash.
    method, path = scope["method"], scope["raw_path"].decode("latin-1")
    allowed = []
    for pattern, operation in _ROUTES:
        if match := pattern.fullmatch(path):
            if operation.method == method or (operation.method, method) == ("GET", "HEAD"):
                scope["path_params"] = {name: unquote(value) for name, value in match.groupdict().items()}
                return operation
            allowed.append(operation.method)
    if allowed:
        message = f"{path} takes {' or '.join(allowed)}, not {method}."
        raise RequestError(message, status=405, code="method_not_allowed")
    raise RequestError(f"There is no {path} here. /docs lists the API.", status=404, code="not_found")


class _HttpApplication:
    """Replaces Starlette's application, whose two wrappers of `send` add overhead to every token."""

    def __init__(
        self, config: GatewayConfig, access: AccessControl, service: ChatService, store: GatewayStorage
    ) -> None:
        self._config, self._access, self._service, self._store = config, access, service, store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, responder = Request(scope, receive), HttpResponder(scope, receive, send)
        set_call_context(request.headers)
        format_error = (
            format_anthropic_error if scope["path"].startswith("/v1/messages") else format_openai_error
        )
        try:
            tenant, operation = self._authenticate(request), _match_route(scope)
            if operation.access == "admin" and not tenant.admin:
                raise make_admin_required_error()
            call = CallContext(
                request, tenant.name, self._service, self._store, self._access.can_view_load(tenant)
            )
            with call.cleanup:
                if operation.access == "metered":
                    call.permit = call.cleanup.enter_context(self._service.admission.admit(tenant.name))
                body = [await self._read_body(request, operation.body, call)] if operation.body else []
                await responder.run(operation.handler(call, *body))
        except ClientDisconnect:
            pass
        except Exception as error:
            request_error = to_request_error(error)
            self._service.metrics.record_http_error(request_error.status)
            await responder.send_error(request_error, format_error)

    async def _read_body(
        self, request: Request, body_type: type[RequestBody], call: CallContext
    ) -> RequestBody:
        data = await read_body(request, self._config.max_body_bytes, call.permit)
        call.body_size = len(data)
        return await call.run_sized_task(body_type.parse, data)

    def _authenticate(self, request: Request) -> Tenant:
        if request.scope["path"] in _OPEN_PATHS:
            return _PROBE_TENANT
        headers = request.headers
        self._access.check_host_and_origin(headers.get("host", ""), headers.get("origin"))
        return self._access.authenticate(
            parse_bearer_token(headers.get("authorization", "")) or headers.get("x-api-key")
        )


def create_app(
    config: GatewayConfig, access: AccessControl, service: ChatService, store: GatewayStorage
) -> ASGIApp:
    app = _HttpApplication(config, access, service, store)
    if config.allowed_origins:
        return CORSMiddleware(app, config.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app
