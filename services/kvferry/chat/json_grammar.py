"""The grammar of a tool's arguments as JSON, spaced as chat templates write it.

llguidance's own `%json` fixes the order of an object's properties, so it is used only for strings and
untyped values.
"""

import json

from kvferry.chat.alternatives import Conjunction, SchemaAlternative, SchemaResolver
from kvferry.chat.lark import LarkBuilder, UnsupportedGrammarError, write_literal, write_repeat
from kvferry.chat.number_grammar import write_number_terminal
from kvferry.chat.object_grammar import ObjectSyntax, ObjectWriter
from kvferry.chat.schema import Schema


class JsonWriter(ObjectSyntax):
    """Use the lexemes of `%json`: the lexer is greedy, so parallel grammars must share their lexemes."""

    before_first = ""
    separator = '", "'
    end = '"}"'
    any_key = r'/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/'

    def __init__(self, lark: LarkBuilder, resolver: SchemaResolver) -> None:
        self._lark = lark
        self._resolver = resolver
        self._objects = ObjectWriter(lark, resolver, self)
        self._rule_names: dict[tuple[SchemaAlternative, ...], str] = {}
        self._undefined: list[tuple[SchemaAlternative, ...]] = []

    def write_arguments(self) -> str:
        return self.write_alternatives(self._resolver.get_alternatives(self._resolver.root))

    def write_alternatives(self, alternatives: list[SchemaAlternative]) -> str:
        """Return an expression for a value that satisfies one of `alternatives`."""
        expression = self._write_reference(alternatives)
        while self._undefined:  # a work list, as references may chain past Python's recursion limit
            containers = self._undefined.pop()
            options = [
                self._write_array(alternative) for alternative in containers if alternative.type == "array"
            ]
            if objects := [alternative for alternative in containers if alternative.type == "object"]:
                options.append(f'"{{" {self._objects.write(objects)}')
            self._lark.define_rule(self._rule_names[containers], " | ".join(options))
        return expression

    def write_name(self, name: str) -> str:
        return " | ".join(write_literal(text[1:-1]) for text in _list_spellings(name))

    def write_key(self, terminal: str) -> str:
        return self._lark.add_terminal(rf'"\"" ({terminal}) "\""') + ' ": "'

    def write_value(self, name: str | None, schema: Conjunction) -> str:
        if not schema:
            return self._lark.write_json({}, unicode_escapes=True)
        return self._write_reference(self._resolver.get_alternatives(schema))

    def _write_reference(self, alternatives: list[SchemaAlternative]) -> str:
        """Return an expression for `alternatives`. The rule for arrays and objects is defined later."""
        if not alternatives:
            raise UnsupportedGrammarError("no value satisfies it")
        self._resolver.count_steps(len(alternatives))
        options = []
        if constants := [value for alternative in alternatives for value in alternative.constants or ()]:
            self._resolver.count_steps(len(constants) // 4)
            texts = dict.fromkeys(text for value in constants for text in _list_spellings(value))
            options.append(self._lark.add_terminal(" | ".join(map(write_literal, texts))))
        unbounded = [alternative for alternative in alternatives if alternative.constants is None]
        if numbers := [
            alternative.get_number_schema()
            for alternative in unbounded
            if alternative.type in ("integer", "number")
        ]:
            options.append(self._lark.add_terminal(" | ".join(map(write_number_terminal, numbers))))
        if strings := [
            _describe_string(alternative) for alternative in unbounded if alternative.type == "string"
        ]:
            options.append(self._lark.write_json({"anyOf": strings}, unicode_escapes=True))
        if containers := tuple(
            alternative for alternative in unbounded if alternative.type in ("array", "object")
        ):
            if containers not in self._rule_names:
                self._rule_names[containers] = self._lark.declare_rule()
                self._undefined.append(containers)
            options.append(self._rule_names[containers])
        return options[0] if len(options) == 1 else self._lark.add_rule(" | ".join(options))

    def _write_array(self, array: SchemaAlternative) -> str:
        num_prefix_items = array.get_num_prefix_items()
        items = []  # The last entry represents all items after the prefix, if any are allowed.
        for index in range(num_prefix_items + 1):
            schema = array.get_item_schema(index)
            if index == array.max_size or not self._resolver.get_alternatives(schema):
                break
            items.append(self.write_value(None, schema))
        rest = ""
        for index, item in reversed([*enumerate(items)]):
            if index == num_prefix_items:
                max_count = array.max_size and array.max_size - index - 1
                next_item = self._lark.add_rule(f"{self.separator} {item}")
                rest = write_repeat(next_item, max(array.min_size - index - 1, 0), max_count)
            rest = self._lark.add_rule(f"{self.separator if index else ''} {item} {rest}")
            rest += "?" if index >= array.min_size else ""
        return f'"[" {rest} "]"'


def _list_spellings(value: object) -> list[str]:
    """Return the JSON encodings of `value`, as some templates escape all non-ASCII characters."""
    text = json.dumps(value, ensure_ascii=False)
    return [text] if text.isascii() else [text, json.dumps(value)]


def _describe_string(alternative: SchemaAlternative) -> Schema:
    schema: Schema = {"type": "string", "minLength": alternative.min_size}
    if alternative.max_size is not None:
        schema["maxLength"] = alternative.max_size
    patterns = [{"type": "string", "pattern": part.pattern} for part in alternative.parts if part.pattern]
    formats = [{"type": "string", "format": part.format} for part in alternative.parts if part.format]
    return schema | {"allOf": patterns + formats}
