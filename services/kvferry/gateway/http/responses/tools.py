"""Converts the tools of a Responses request to the function tools that chat templates support."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.chat.request import Tool
from kvferry.core.errors import RequestError
from kvferry.gateway.http.body import make_unsupported_error
from kvferry.gateway.http.call import JsonObject
from kvferry.gateway.http.fields import filter_allowed_tools
from kvferry.gateway.http.items import qualify_tool_name
from kvferry.gateway.limits import convert_json

# These tools run on OpenAI's servers, so they are omitted from the prompt.
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")


class _InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class _ToolSpec(Struct):
    type: str = "function"
    name: Annotated[str, Meta(max_length=128)] | None = None  # A namespace's name prefixes each of its tools.
    namespace: str | None = None  # Set only in a tool choice.
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: list["_ToolSpec"] | None = None


class ToolChoice(_ToolSpec):
    """A tool choice of type `function`, `custom` or `allowed_tools`."""

    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class ToolOrigin:
    """A tool's name, namespace and type as the client declared them."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # A custom tool takes free text, which the model passes as the argument `input`.


def _to_function_tool(spec: _ToolSpec, name: str) -> Tool:
    if spec.type == "function":
        return Tool(
            name=name, description=spec.description, parameters=spec.parameters, strict=bool(spec.strict)
        )
    input_schema: JsonObject = {"type": "string"}
    if spec.format and spec.format.definition:
        input_schema["description"] = (
            f"Must follow this {spec.format.syntax} grammar:\n{spec.format.definition}"
        )
        if spec.format.syntax == "regex":
            input_schema["pattern"] = f"^(?:{spec.format.definition})$"
    schema = {"type": "object", "properties": {"input": input_schema}, "required": ["input"]}
    return Tool(name=name, description=spec.description, parameters=schema | {"additionalProperties": False})


class ToolSet:
    def __init__(self, specs: list[JsonObject]) -> None:
        self._tools: list[Tool] = []
        self._origins: dict[str, ToolOrigin] = {}
        self._qualified_names: dict[str, str] = {}
        for i, spec in enumerate(convert_json(specs, list[_ToolSpec], "`tools`")):
            if spec.type == "namespace":
                for member in spec.tools or ():
                    self._add_tool(member, spec.name, f"tools[{i}]")
            elif not spec.type.startswith(_HOSTED_TOOLS):
                self._add_tool(spec, None, f"tools[{i}]")

    def get_origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name) or ToolOrigin(name)

    def get_request_fields(self, choice: str | ToolChoice) -> JsonObject:
        tools = tuple(self._tools)
        if isinstance(choice, str):
            return {"tools": tools, "tool_choice": choice}
        if choice.type == "allowed_tools":
            names = [
                self._resolve_tool_name(spec)
                for spec in choice.tools or ()
                if not spec.type.startswith(_HOSTED_TOOLS)
            ]
            return {"tools": filter_allowed_tools(tools, names), "tool_choice": choice.mode}
        return {"tools": tools, "tool_choice": "required", "tool_name": self._resolve_tool_name(choice)}

    def _add_tool(self, spec: _ToolSpec, namespace: str | None, param: str) -> None:
        if spec.type not in ("function", "custom"):
            raise make_unsupported_error(
                param, f"Its type is `{spec.type}`; describe the tool as a `function` instead."
            )
        if not spec.name:
            raise RequestError(f"`{param}` has no `name`.", param=param)
        name = qualify_tool_name(namespace, spec.name)
        self._tools.append(_to_function_tool(spec, name))
        self._origins[name] = ToolOrigin(spec.name, namespace, spec.type == "custom")
        self._qualified_names.setdefault(spec.name, name)

    def _resolve_tool_name(self, spec: _ToolSpec) -> str:
        if spec.type not in ("function", "custom") or not spec.name:
            raise make_unsupported_error("tool_choice", "It must name a function or custom tool.")
        name = qualify_tool_name(spec.namespace, spec.name)
        return name if name in self._origins else self._qualified_names.get(name, name)
