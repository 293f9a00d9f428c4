"""The Jinja environment of transformers, with string operations that keep provenance."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

from kvferry.chat.provenance import (
    TrackedText,
    add_operands,
    call_tracked,
    concatenate,
    find_template_ranges,
    mark_safe,
    track_derived_text,
    track_value,
    trust_text,
)

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_DATA_TYPES = frozenset((str, TrackedText, dict))
_FAST_LOOKUP_TYPES = _PLAIN_DATA_TYPES | {LoopContext, Namespace}
_INSERTING_METHODS = frozenset(("format", "format_map", "join", "replace"))
# The other text filters call methods of `TrackedText`, or are replaced in `Sandbox.__init__`.
_OPAQUE_FILTERS = ("format", "indent", "reverse", "striptags", "title", "truncate", "urlencode", "wordwrap")
_TRACKED_KEYS = ("function", "name", "content", "tool_calls")  # the paths to a message's, call's or tool's id
_MAX_TRACKED_DEPTH = 5
_DEFAULT_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Compiles one template. Its `render` returns a `TrackedText`."""

    concat = staticmethod(concatenate)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, loopcontrols]
        )
        self._safe_attributes: set[tuple[type, str]] = set()
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: call_tracked(datetime.now().strftime, pattern)
        replace_filter, string_filter = self.filters["replace"], self.filters["string"]
        self.filters |= {name: _track_filter(self.filters[name]) for name in _OPAQUE_FILTERS}
        self.filters |= {
            "tojson": _encode_json,
            "join": self._join_items,
            "safe": mark_safe,
            "string": lambda value: string_filter(value) if isinstance(value, str) else track_value(value),
            "replace": jinja2.pass_eval_context(
                lambda context, value, *args, **kwargs: replace_filter(
                    context, track_value(value), *args, **kwargs
                )
            ),
            "_add": add_operands,
            "_concatenate": lambda values: concatenate(map(track_value, values)),
            "_output": track_value,
        }

    def compile_tree(self, tree: nodes.Template) -> jinja2.Template:
        """Compile `tree`, modifying it in place."""
        tracked_tree = _TrackingTransformer(self).visit(tree)
        return self.from_string(tracked_tree.set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Equivalent to the base class, whose checks would dominate a long conversation."""
        object_type = type(obj)
        if object_type is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if object_type is str and attribute in _INSERTING_METHODS:
            obj = track_value(obj)
        elif (object_type, attribute) in self._safe_attributes:
            value = getattr(obj, attribute, missing)
            # A namespace can hold a `str.format` method under any name.
            if value is not missing and (object_type is not Namespace or not callable(value)):
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and type(obj) in _FAST_LOOKUP_TYPES:
            self._safe_attributes.add((type(obj), attr))
        return is_safe

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Macros and methods of strings and dicts are always safe to call, and need no context."""
        if type(function) is Macro or type(getattr(function, "__self__", None)) in _PLAIN_DATA_TYPES:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrap_method = super().wrap_str_format
        if (wrapper := wrap_method(value)) is None or type(value.__self__) is not TrackedText:
            return wrapper

        def format_text(text: str, /, *args: Any, **kwargs: Any) -> str:
            method = wrap_method(getattr(text, value.__name__))
            assert method is not None
            return method(*args, **kwargs)

        return partial(call_tracked, format_text, value.__self__)

    def _join_items(self, value: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            value = map(make_attrgetter(self, attribute), value)
        return track_value(d).join(map(track_value, value))


class _TrackingTransformer(NodeTransformer):
    """Replaces a template's string literals by equal `TrackedText`, and `+` and `~` by tracking filters."""

    def __init__(self, environment: TemplateSandbox) -> None:
        self._environment = environment
        self._literal_count = 0

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return self._create_literal(node.value, node.lineno) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return self._create_literal(node.data, node.lineno)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        node.node = self.visit(node.node)
        if not isinstance(node.arg, nodes.Const):  # a key is never output, and a plain one is faster
            node.arg = self.visit(node.arg)
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Expr:
        operands, left = [node.right], node.left
        while isinstance(left, nodes.Add):
            operands.append(left.right)
            left = left.left
        operands = [left, *reversed(operands)]
        if any(isinstance(operand, nodes.Const) and isinstance(operand.value, str) for operand in operands):
            return self._apply_to_operands("_add", operands, node.lineno)
        self.generic_visit(node)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return self._apply_to_operands("_concatenate", node.nodes, node.lineno)

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        node.nodes = [
            child if isinstance(child, nodes.EnvironmentAttribute) else _apply_filter("_output", child)
            for child in map(self.visit, node.nodes)
        ]
        return node

    def _apply_to_operands(self, name: str, operands: list[nodes.Expr], lineno: int) -> nodes.Expr:
        return _apply_filter(name, nodes.Tuple(list(map(self.visit, operands)), "load", lineno=lineno))

    def _create_literal(self, text: str, lineno: int) -> nodes.Expr:
        """Store `text` as an environment attribute, as Jinja would compile a constant to a plain `str`."""
        self._literal_count += 1
        name = f"literal_{self._literal_count}"
        setattr(self._environment, name, trust_text(text))
        return nodes.EnvironmentAttribute(name, lineno=lineno)


def _apply_filter(name: str, argument: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(argument, name, [], [], None, None, lineno=argument.lineno)


def _track_filter(function: Callable[..., Any]) -> Callable[..., Any]:
    context_count = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        return call_tracked(partial(function, *args[:context_count]), *args[context_count:], **kwargs)

    return call_filter


class _GenerationExtension(Extension):
    """`{% generation %}` blocks matter only in training."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _encode_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    encode: Callable[[Any], str] = _DEFAULT_JSON_ENCODER.encode
    if ensure_ascii or sort_keys or indent is not None or separators is not None:
        encode = partial(
            json.dumps, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    if type(value) is TrackedText and any(find_template_ranges(value)):
        return call_tracked(encode, value)  # type: ignore[no-any-return]
    return track_derived_text(encode(value), _find_tracked_values(value, _MAX_TRACKED_DEPTH))


def _find_tracked_values(value: Any, depth: int) -> list[TrackedText]:
    if type(value) is TrackedText:
        return [value]
    if not depth or type(value) not in (dict, list):
        return []
    items = value if type(value) is list else filter(None, map(value.get, _TRACKED_KEYS))
    return [text for item in items for text in _find_tracked_values(item, depth - 1)]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
