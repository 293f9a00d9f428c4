"""The grammar of formats that put each argument between tags: strings raw, and all else as JSON.

Only the schema distinguishes the string `1` from the number. The grammar must match `tagged_call.py`.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from kvferry.chat.alternatives import Conjunction, SchemaAlternative, SchemaResolver
from kvferry.chat.json_grammar import JsonWriter
from kvferry.chat.lark import ANY_TEXT, LarkBuilder, UnsupportedGrammarError, write_literal
from kvferry.chat.number_grammar import write_number_terminal
from kvferry.chat.object_grammar import ObjectSyntax, ObjectWriter
from kvferry.chat.patterns import write_search_terminal

# Templates that write a value with Jinja's `string` filter spell these as Python does.
PYTHON_LITERALS = {"None": None, "True": True, "False": False}
_FIRST_CHARACTERS = {
    "null": "n",
    "boolean": "tf",
    "integer": r"0-9\-",
    "number": r"0-9\-",
    "string": '"',
    "array": r"\[",
    "object": "{",
}


def get_container_prefix(resolver: SchemaResolver, schemas: list[Conjunction]) -> str | None:
    """Return a regex for the first two characters of the arrays and objects that `schemas` declare.

    The lexer cannot backtrack, so text that starts in this way must be JSON even where a string is allowed.
    That is not needed if every schema allows any text: the parser then decides.
    """
    satisfiable = [schema for schema in schemas if resolver.get_alternatives(schema)]
    if all(_allows_any_text(resolver.get_alternatives(schema)) for schema in satisfiable):
        return None
    alternatives = [
        alternative for schema in satisfiable if schema for alternative in resolver.get_alternatives(schema)
    ]
    prefixes = set()
    for alternative in alternatives:
        if alternative.type == "object":
            prefixes.add(r'\{["}]')
        elif alternative.type == "array":
            items = resolver.get_alternatives(alternative.get_item_schema(0))
            prefixes.add(rf"\[[\]{''.join(sorted({_FIRST_CHARACTERS[item.type] for item in items}))}]")
    prefix = "|".join(sorted(prefixes))
    strings = [
        text
        for alternative in alternatives
        if alternative.type == "string"
        for text in alternative.constants or ()
    ]
    return prefix if prefix and not any(re.match(prefix, text) for text in strings) else None


def _allows_any_text(alternatives: list[SchemaAlternative]) -> bool:
    return any(
        alternative.type == "string"
        and (alternative.constants, alternative.min_size, alternative.max_size) == (None, 0, None)
        and not any(part.pattern for part in alternative.parts)
        for alternative in alternatives
    )


class TaggedWriter(ObjectSyntax):
    """Each argument is `key_start`, `write_key(its name)`, its value, the tag `value_end` and `gap`."""

    any_key = r"/[^<>\n]+/"

    def __init__(
        self,
        lark: LarkBuilder,
        resolver: SchemaResolver,
        *,
        key_start: str,
        write_key: Callable[[str], str],
        value_end: str,
        gap: str,
        end: str,
    ) -> None:
        self.before_first = self.separator = key_start
        self.end = end
        self._lark = lark
        self._resolver = resolver
        self._write_key = write_key
        self._value_end = value_end
        self._gap = gap
        self._json = JsonWriter(lark, resolver)
        self._objects = resolver.get_alternatives(resolver.root)
        self._prefixes: dict[str | None, str | None] = {}

    def write_arguments(self) -> str:
        if not self._objects:
            raise UnsupportedGrammarError("no value satisfies it")
        return ObjectWriter(self._lark, self._resolver, self).write(self._objects)

    def write_key(self, terminal: str) -> str:
        return self._write_key(terminal)

    def write_value(self, name: str | None, schema: Conjunction) -> str:
        """All scalars are lexemes with the same terminator, so several alternatives can match in parallel."""
        lark, end = self._lark, self._value_end
        alternatives = self._resolver.get_alternatives(schema)
        prefix = self._get_prefix(name, schema)
        strings = [
            _write_raw_string(lark, alternative, end)
            for alternative in alternatives
            if alternative.type == "string" and alternative.constants is None
        ]
        allows_any_text = _allows_any_text(alternatives)
        texts = [ANY_TEXT] if allows_any_text else strings
        if texts and prefix:
            texts = [f"({' | '.join(texts)}) & ~(/{prefix}/ {ANY_TEXT})"]
        if not allows_any_text:
            texts += self._write_scalars(alternatives)
        options = [lark.write_until_tag(end, " | ".join(texts))] if texts else []
        containers = [alternative for alternative in alternatives if alternative.type in ("array", "object")]
        if allows_any_text and prefix:  # for another alternative of the tool; here the JSON may be a string
            any_container = lark.write_json({"type": ["array", "object"]}, unicode_escapes=True)
            options.append(f"{any_container} {lark.write_tag(end)}")
        elif containers and not allows_any_text:
            options.append(f"{self._json.write_alternatives(containers)} {lark.write_tag(end)}")
        return f"{lark.add_rule(' | '.join(options))} {self._gap}"

    def _get_prefix(self, name: str | None, schema: Conjunction) -> str | None:
        """Return the container prefix of the argument `name`, over all alternatives of the tool's schema."""
        resolver = self._resolver
        if len(self._objects) == 1:
            return get_container_prefix(resolver, [schema])
        if name not in self._prefixes:
            declaring_objects = self._objects_by_name.get(name, [])
            schemas = (
                [resolver.get_property_schema(alternative, name) for alternative in declaring_objects]
                if name is not None
                else []
            )
            if len(declaring_objects) < len(self._objects):
                schemas += self._unlisted_schemas
            resolver.count_steps(len(schemas))
            self._prefixes[name] = get_container_prefix(resolver, schemas)
        return self._prefixes[name]

    @cached_property
    def _objects_by_name(self) -> dict[str | None, list[SchemaAlternative]]:
        index: dict[str | None, list[SchemaAlternative]] = {}
        for alternative in self._objects:
            for name in alternative.get_property_names():
                index.setdefault(name, []).append(alternative)
        return index

    @cached_property
    def _unlisted_schemas(self) -> list[Conjunction]:
        """The distinct schemas that the alternatives give to arguments that they do not list."""
        schemas = (
            alternative.get_property_schema(None, matched_patterns)
            for alternative in self._objects
            for matched_patterns in [(), *((pattern,) for pattern in alternative.get_key_patterns())]
        )
        return [*{frozenset(map(id, schema)): schema for schema in schemas}.values()]

    def _write_scalars(self, alternatives: list[SchemaAlternative]) -> list[str]:
        """Return terminals for the constants and numbers among `alternatives`."""
        texts = [
            text
            for alternative in alternatives
            for value in alternative.constants or ()
            for text in _serialize_constant(value)
        ]
        self._resolver.count_steps(len(alternatives) + len(texts) // 4)
        is_control = self._lark.is_control_token(self._value_end)
        terminals = [
            write_literal(text) for text in dict.fromkeys(texts) if is_control or self._value_end not in text
        ]
        if texts and not terminals:
            raise UnsupportedGrammarError(f'a "const" or "enum" contains the closing tag {self._value_end!r}')
        return terminals + [
            self._lark.add_terminal(write_number_terminal(alternative.get_number_schema()))
            for alternative in alternatives
            if alternative.type in ("integer", "number") and alternative.constants is None
        ]


def _serialize_constant(constant: Any) -> list[str]:
    if isinstance(constant, str):
        return [constant]
    return [json.dumps(constant), *(text for text, value in PYTHON_LITERALS.items() if value is constant)]


def _write_raw_string(lark: LarkBuilder, string: SchemaAlternative, end: str) -> str:
    """Match text that satisfies `string` wherever the first occurrence of `end` terminates it."""
    min_length, max_length = string.min_size, string.max_size

    def write_length(low: int, high: int | None) -> str:
        return f"/(?s:.{{{low},{'' if high is None else high}}})/"

    if patterns := [write_search_terminal(part.pattern) for part in string.parts if part.pattern]:
        return lark.write_text_without(end, " & ".join([write_length(min_length, max_length), *patterns]))
    if not min_length:
        return ANY_TEXT if max_length is None else write_length(0, max_length)
    # Only an `end` near the start could come too early. Ruling it out over thousands of counted
    # characters would exhaust the lexer.
    head_length = min_length + len(end)
    if max_length is None or max_length <= head_length:
        return lark.write_text_without(end, write_length(min_length, max_length))
    short = lark.write_text_without(end, write_length(min_length, head_length))
    head = lark.write_text_without(end, write_length(head_length, head_length))
    return f"{short} | ({head}) {write_length(0, max_length - head_length)}"
