"""JSON Schema normalization and reference resolution."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from kvferry.chat.lark import UnsupportedGrammarError

Schema = dict[str, Any]

MAX_DEPTH = 64
_DEFAULT_BASE_URI = "file:///schema.json"  # of a schema without `$id`; it is never opened
_ENFORCED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
# Values for which a keyword that llguidance does not support has no effect.
_NO_OP_KEYWORD_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
# llguidance fails on wider bounds, such as those that generators write for a 64-bit integer or a double.
_MAX_NUMERIC_BOUND = 2**63 - 1024
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [v for v in level if isinstance(v, dict | list)]
        if not level:
            return False
        level = [child for v in level for child in (v.values() if isinstance(v, dict) else v)]
    return True


def simplify_schema(schema: Any) -> Any:
    """Return a copy of `schema` without annotations and no-op keywords."""
    if isinstance(schema, list):
        return [simplify_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy: Schema = {}
    for key, value in schema.items():
        if (value is None and key != "const") or (
            key in _NO_OP_KEYWORD_VALUES and value in _NO_OP_KEYWORD_VALUES[key]
        ):
            continue
        if key == "anyOf" and isinstance(value, list):
            # Zod writes "undefined" as an option that no value satisfies.
            copy[key] = [simplify_schema(option) for option in value if option != {"not": {}}]
        elif key in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[key] = {name: simplify_schema(child) for name, child in value.items()}
        elif (
            key in _BOUND_SIGNS
            and isinstance(value, int | float)
            and value * _BOUND_SIGNS[key] > _MAX_NUMERIC_BOUND
        ):
            copy[key] = _MAX_NUMERIC_BOUND * _BOUND_SIGNS[key]
        elif key not in _ANNOTATIONS and (key != "format" or value in _ENFORCED_FORMATS):
            copy[key] = value if key in _DATA_KEYWORDS else simplify_schema(value)
    return copy


def make_arguments_schema(parameters: Schema | None) -> Schema:
    """Return a tool's schema. If it lists properties, `additionalProperties` defaults to false."""
    schema: Schema = simplify_schema(parameters or {"properties": {}})
    schema_type = schema.get("type", "object")
    if "object" not in (schema_type if isinstance(schema_type, list) else [schema_type]):
        raise UnsupportedGrammarError('"type" must be "object"')
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not schema.keys() & {*COMBINATORS, "patternProperties", "minProperties"}
    ):
        schema.setdefault("additionalProperties", False)
    return schema


class ReferenceIndex:
    """Resolves `$ref` within one schema: JSON pointers, `$id` and `$anchor`. Nothing is fetched."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def resolve(self, reference: str, subschema: Schema) -> Any:
        """Return the target of `reference`, which is the `$ref` of `subschema`."""
        try:
            targets, base_uris = self._index
            uri, _, fragment = reference.partition("#")
            uri = urljoin(base_uris[id(subschema)], uri) if uri else base_uris[id(subschema)]
            anchor, *steps = unquote(fragment).split("/")
            target = targets[uri, anchor]
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise UnsupportedGrammarError(f'"$ref" {reference[:200]!r} does not resolve') from None
        return target

    @cached_property
    def _index(self) -> tuple[dict[tuple[str, str], Any], dict[int, str]]:
        """The subschemas by URI and anchor, and the base URI of each subschema by its id."""
        targets: dict[tuple[str, str], Any] = {(_DEFAULT_BASE_URI, ""): self._root}
        base_uris = {}
        pending: list[tuple[Any, str]] = [(self._root, _DEFAULT_BASE_URI)]
        while pending:
            node, base_uri = pending.pop()
            if isinstance(node, dict):
                if isinstance(identifier := node.get("$id"), str):
                    uri, _, anchor = identifier.partition("#")
                    base_uri = urljoin(base_uri, uri) if uri else base_uri
                    targets.setdefault((base_uri, anchor), node)
                if isinstance(node.get("$anchor"), str):
                    targets.setdefault((base_uri, node["$anchor"]), node)
                base_uris[id(node)] = base_uri
            children = node.values() if isinstance(node, dict) else node
            pending += [(child, base_uri) for child in children if isinstance(child, dict | list)]
        return targets, base_uris
