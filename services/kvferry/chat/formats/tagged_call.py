"""The parser for a call whose arguments are each between tags. It emits them as a JSON object."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from kvferry.chat.alternatives import Conjunction, SchemaAlternative, SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import MAX_PARSER_STEPS
from kvferry.chat.formats.tagged import PYTHON_LITERALS, get_container_prefix
from kvferry.chat.lark import UnsupportedGrammarError
from kvferry.chat.scanner import OutputScanner, Parse

_MIN_VALIDATION_STEPS, _VALIDATION_STEPS_PER_CHAR = 5000, 20  # so that the cost is linear in the output
# Raised for a schema that `tool_choice="auto"` left unenforced, or a value too costly to validate.
_SCHEMA_ERRORS = (UnsupportedGrammarError, RecursionError)


class _Argument(Struct):
    """The constraints of a tool schema's remaining alternatives on one argument."""

    schemas: dict[SchemaAlternative, Conjunction] = {}  # For the alternatives that allow the argument.
    is_string: bool = False
    json_prefix: str | None = None  # A regex; the grammar constrains a value with this prefix to JSON.


class ArgumentsParser:
    """Parse tagged arguments. One whose type depends on later ones, as in a tagged union, is emitted last."""

    def __init__(self, buffer: EventBuffer, name: str, resolver: SchemaResolver) -> None:
        self._buffer = buffer
        self._resolver = resolver
        # The alternatives that the arguments so far satisfy.
        self._candidates = resolver.get_alternatives(resolver.root)
        self._is_union = len(self._candidates) > 1
        self._names: set[str] = set()
        # The JSON under each alternative, by argument name.
        self._deferred: dict[str, dict[SchemaAlternative, str]] = {}
        self._separator = ""
        buffer.start_call(name)
        buffer.add_arguments("{")

    def parse_value(self, scanner: OutputScanner, name: str, end: str) -> Parse[None]:
        self._names.add(name)
        argument = self._describe_argument(name)
        pieces: list[str] = []
        if argument.is_string:

            def emit_escaped(text: str) -> None:
                if not scanner.has_ended:  # Otherwise `text` is a truncated prefix of `end`.
                    pieces.append(text)
                    self._buffer.add_arguments(msgspec.json.encode(text)[1:-1].decode())

            self._emit_property(name, '"')
            yield from scanner.stream_until(end, emit_escaped)
            self._buffer.add_arguments('"')
            if len(self._candidates) > 1:
                self._narrow_candidates(argument, "".join(pieces))
            return
        while len(scanner.text) < 2 and scanner.text in "[{":
            yield from scanner.wait_for_input()
        if argument.json_prefix and re.match(argument.json_prefix, scanner.text):
            # A string inside the JSON value may contain `end`.
            yield from scanner.stream_json_value(pieces.append)
        yield from scanner.stream_until(end, pieces.append)
        text = "".join(pieces)
        interpretations = self._narrow_candidates(argument, text)
        if len(set(interpretations.values())) > 1:
            self._deferred[name] = interpretations
        else:
            self._emit_property(
                name, next(iter(interpretations.values()), None) or next(_list_interpretations(text))[1]
            )

    def close(self) -> None:
        if self._deferred:
            complete = (
                candidate
                for candidate in self._candidates
                if candidate.required.keys() <= self._names and candidate.allows_size(len(self._names))
            )
            chosen = next(complete, self._candidates[0])
            for name, interpretations in self._deferred.items():
                self._emit_property(name, interpretations[chosen])
        self._buffer.add_arguments("}")
        self._buffer.end_call()

    def _emit_property(self, name: str, text: str) -> None:
        self._buffer.add_arguments(f"{self._separator}{json.dumps(name, ensure_ascii=False)}: {text}")
        self._separator = ", "

    def _describe_argument(self, name: str) -> _Argument:
        resolver, argument, typed = self._resolver, _Argument(), []
        resolver.remaining_steps = MAX_PARSER_STEPS
        try:
            for candidate in self._candidates:
                schema = resolver.get_property_schema(candidate, name)
                if alternatives := resolver.get_alternatives(schema):
                    argument.schemas[candidate] = schema
                    typed += alternatives if schema else []
            types = {alternative.type for alternative in typed}
            argument.is_string = types == {"string"}
            if "string" not in types and typed and all(argument.schemas.values()):
                argument.json_prefix = r"[\[{]"
            elif not self._is_union:
                argument.json_prefix = get_container_prefix(resolver, [*argument.schemas.values()])
        except _SCHEMA_ERRORS:
            return _Argument()
        return argument

    def _narrow_candidates(self, argument: _Argument, text: str) -> dict[SchemaAlternative, str]:
        """Keep the candidates under which `text` is valid, and return the JSON that it means in each."""
        self._resolver.remaining_steps = _MIN_VALIDATION_STEPS + _VALIDATION_STEPS_PER_CHAR * len(text)
        options = [(text, _encode_string(text))] if argument.is_string else [*_list_interpretations(text)]
        interpretations = {}
        for candidate, schema in argument.schemas.items():
            if schema and (interpretation := self._select_interpretation(options, schema)):
                interpretations[candidate] = interpretation
        # A type that one alternative declares also holds in those that leave the argument untyped.
        default = next(iter(interpretations.values()), options[0][1])
        interpretations |= {
            candidate: default for candidate, schema in argument.schemas.items() if not schema
        }
        if interpretations:
            self._candidates = [candidate for candidate in self._candidates if candidate in interpretations]
        return interpretations

    def _select_interpretation(self, options: list[tuple[Any, str]], schema: Conjunction) -> str | None:
        alternatives = self._resolver.get_alternatives(schema)
        text, string_json = options[-1]
        strings = [alternative for alternative in alternatives if alternative.type == "string"]
        if any(text in (alternative.constants or ()) for alternative in strings):
            return string_json
        if not strings and len(self._candidates) == 1:  # The grammar validated the only interpretation.
            return options[0][1]
        for value, value_json in options:
            try:
                if self._resolver.is_valid(value, schema):
                    return value_json
            except _SCHEMA_ERRORS:
                return value_json
        return None


def _encode_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _list_interpretations(text: str) -> Iterator[tuple[Any, str]]:
    """Yield the values that `text` can denote, each with its JSON. The last is the string itself."""
    if text in PYTHON_LITERALS:
        yield PYTHON_LITERALS[text], json.dumps(PYTHON_LITERALS[text])
    else:
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_constant=int)  # `int` rejects NaN and Infinity.
            if isinstance(value, list | dict) or (not isinstance(value, str) and text == text.strip()):
                yield value, text.strip()
    yield text, _encode_string(text)
