"""Generates the OpenAPI document from the routes and their types, and renders it as a page."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any

import jinja2
import msgspec
from starlette.responses import HTMLResponse, Response
from starlette.routing import compile_path

from kvferry.gateway.http import status
from kvferry.gateway.http.call import CallContext, JsonObject, Operation, encode_json
from kvferry.gateway.http.reply_schemas import REPLY_TYPES, ErrorReply

OPEN_PATHS = ("/openapi.json", "/docs")  # These are identical on every server, so they need no API key.
_CSP_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}


def _describe_operation(operation: Operation, schemas: Mapping[Any, JsonObject]) -> JsonObject:
    """`schemas` maps each body and reply type to its schema."""
    _, path, path_names = compile_path(operation.path)
    string_schema = {"schema": {"type": "string"}}
    reply_types = zip(operation.replies, REPLY_TYPES[operation.method, path], strict=True)
    description: JsonObject = {
        "operationId": operation.operation_id or operation.handler.__name__,
        "summary": inspect.getdoc(operation.handler),
        "parameters": [{"name": name, "in": "path", "required": True, **string_schema} for name in path_names]
        + [{"name": name, "in": "query", **string_schema} for name in operation.query],
        "responses": {
            "200": {
                "description": "Success. The schema of a stream is that of each event's data.",
                "content": {media_type: {"schema": schemas[kind]} for media_type, kind in reply_types},
            },
            "default": {
                "description": "An error. `error.message` names the cause.",
                "content": {"application/json": {"schema": schemas[ErrorReply]}},
            },
        },
    }
    if operation.body:
        content = {"application/json": {"schema": schemas[operation.body]}}
        description["requestBody"] = {"required": True, "content": content}
    if path in status.OPEN_PATHS:
        description["security"] = []
    return description


def _build_document(operations: Sequence[Operation]) -> JsonObject:
    body_types = [operation.body for operation in operations if operation.body]
    types = [*dict.fromkeys(chain(body_types, *REPLY_TYPES.values(), [ErrorReply]))]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas_by_type = dict(zip(types, references, strict=True))
    paths: dict[str, JsonObject] = {}
    for operation in operations:
        methods = paths.setdefault(compile_path(operation.path)[1], {})
        methods[operation.method.lower()] = _describe_operation(operation, schemas_by_type)
    security_schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvferry", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": security_schemes},
        "security": [{"bearer": []}, {"apiKey": []}, {}],
    }


def _render_page(document: JsonObject) -> str:
    environment = jinja2.Environment(autoescape=True)
    source = files(__package__).joinpath("docs.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(document)


def create_docs_operations(operations: Sequence[Operation]) -> list[Operation]:
    """Return the routes that document `operations`. They need no key, so each response is cached."""
    get_json = cache(lambda: encode_json(_build_document(operations)))
    get_page = cache(lambda: _render_page(_build_document(operations)).encode())

    async def openapi(call: CallContext) -> Response:
        return Response(get_json(), media_type="application/json")

    async def docs(call: CallContext) -> HTMLResponse:
        return HTMLResponse(get_page(), headers=_CSP_HEADERS)

    return [
        Operation("GET", "/openapi.json", openapi, access="tenant"),
        Operation("GET", "/docs", docs, access="tenant"),
    ]
