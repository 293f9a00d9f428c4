"""Serves the web console. Its static files need no API key; its scripts send one to the API."""

from importlib.resources import files

from starlette.responses import Response

from kvferry.gateway.http.call import CallContext, Operation

_SCRIPTS = ("main.js", "common.js", "cluster.js", "chat.js", "receipt.js", "tools.js")
_FILES = {
    "/": ("index.html", "text/html"),
    "/console/style.css": ("style.css", "text/css"),
    **{f"/console/{name}": (name, "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
OPEN_PATHS = tuple(_FILES)


async def get_console_file(call: CallContext) -> Response:
    name, media_type = _FILES[call.http.scope["path"]]
    return Response(files(__name__).joinpath(name).read_bytes(), media_type=media_type, headers=_HEADERS)


OPERATIONS = [Operation("GET", path, get_console_file, access="tenant") for path in _FILES]
