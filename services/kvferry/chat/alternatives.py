"""Expands a tool's JSON Schema into alternatives that each have one type and no combinators.

The grammar and the parser both read a schema through `SchemaResolver`, so they agree on a value's type.
Subschemas are intersected lazily, as a `Conjunction`, which keeps recursive schemas finite.
"""

import json
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from fractions import Fraction
from itertools import combinations
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, Struct, field

from kvferry.chat.lark import UnsupportedGrammarError
from kvferry.chat.patterns import PatternMatcher
from kvferry.chat.schema import ReferenceIndex, Schema

JsonType = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
type Conjunction = tuple[Any, ...]  # subschemas that all apply to one value
type _Choices = dict[int, int]  # the index of the option taken in each `oneOf`, by the id of its subschema
_SchemaCount = Annotated[float, Meta(ge=0, multiple_of=1)]  # 2.0 is an integer in JSON Schema

_MAX_EXPANSION_STEPS = 20_000  # for one value
_PATTERN_COMPILE_STEPS = 1000
_ALL_TYPES: tuple[JsonType, ...] = get_args(JsonType)
_TYPE_BY_CLASS: dict[type, JsonType] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_UNSUPPORTED_KEYWORDS = frozenset(
    {"not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)


class SchemaKeywords(Struct, rename="camel"):
    """The supported keywords of one subschema. Nested subschemas remain plain decoded JSON."""

    type: JsonType | list[JsonType] | None = None
    const: Any = UNSET
    enum: list[Any] | None = None
    ref: str | None = field(default=None, name="$ref")
    all_of: list[Any] = []
    any_of: list[Any] | None = None
    one_of: list[Any] | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: bool | int | float | None = None
    exclusive_maximum: bool | int | float | None = None
    multiple_of: Annotated[float, Meta(gt=0)] | None = None
    min_length: _SchemaCount = 0
    max_length: _SchemaCount | None = None
    pattern: str | None = None
    format: str | None = None
    prefix_items: list[Any] = []
    items: Any = True
    additional_items: Any = True
    min_items: _SchemaCount = 0
    max_items: _SchemaCount | None = None
    properties: dict[str, Any] = {}
    pattern_properties: dict[str, Any] = {}
    additional_properties: Any = True
    required: list[str] = []
    min_properties: _SchemaCount = 0
    max_properties: _SchemaCount | None = None

    def __post_init__(self) -> None:
        """Normalize the syntax of earlier drafts, and reduce `const` and `enum` to an `enum` of scalars."""
        if isinstance(self.items, list):
            self.prefix_items, self.items = self.items, self.additional_items
        if isinstance(self.exclusive_minimum, bool):
            self.exclusive_minimum = self.minimum if self.exclusive_minimum else None
        if isinstance(self.exclusive_maximum, bool):
            self.exclusive_maximum = self.maximum if self.exclusive_maximum else None
        if self.const is not UNSET:
            self.all_of = [*self.all_of, {"enum": [self.const]}]
        if self.enum and any(isinstance(value, list | dict) for value in self.enum):
            self.all_of = [*self.all_of, {"anyOf": [_describe_constant(value) for value in self.enum]}]
            self.enum = None

    def get_types(self) -> set[JsonType]:
        types = (
            {self.type} if isinstance(self.type, str) else set(_ALL_TYPES if self.type is None else self.type)
        )
        return types | {"integer"} if "number" in types else types


def _read_valid_keywords(subschema: Any) -> SchemaKeywords:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(subschema, SchemaKeywords)
    valid = {}
    for keyword, value in subschema.items() if isinstance(subschema, dict) else ():
        with suppress(msgspec.ValidationError):
            msgspec.convert({keyword: value}, SchemaKeywords)
            valid[keyword] = value
    return msgspec.convert(valid, SchemaKeywords)


def _describe_constant(value: Any) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    if isinstance(value, dict):
        properties = {name: {"const": item} for name, item in value.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [*value],
            "additionalProperties": False,
        }
    return {"enum": [value]}


def _get_type(value: Any) -> JsonType:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_BY_CLASS[type(value)]


class SchemaAlternative:
    """The values of one type that satisfy the local keywords of all `parts`."""

    def __init__(self, json_type: JsonType, parts: tuple[SchemaKeywords, ...]) -> None:
        self.type = json_type
        self.parts = parts
        self.constants: list[Any] | None = None  # if set, the only values
        # The bounds on a string's characters, an array's items or an object's properties.
        sizes = [
            (part.min_length, part.max_length)
            if json_type == "string"
            else (part.min_items, part.max_items)
            if json_type == "array"
            else (part.min_properties, part.max_properties)
            for part in parts
        ]
        self.min_size = max((int(low) for low, _ in sizes), default=0)
        self.max_size = min((int(high) for _, high in sizes if high is not None), default=None)
        self.required = dict.fromkeys(name for part in parts for name in part.required)

    def get_property_names(self) -> list[str]:
        return [*dict.fromkeys(name for part in self.parts for name in part.properties) | self.required]

    def get_key_patterns(self) -> list[str]:
        return [*dict.fromkeys(pattern for part in self.parts for pattern in part.pattern_properties)]

    def get_property_schema(self, name: str | None, matched_patterns: tuple[str, ...] = ()) -> Conjunction:
        """`name` is None for a property that no part lists."""
        subschemas = []
        for part in self.parts:
            matched = [part.pattern_properties[p] for p in matched_patterns if p in part.pattern_properties]
            if name is not None and name in part.properties:
                matched.append(part.properties[name])
            subschemas += matched or [part.additional_properties]
        return _drop_unconstrained(subschemas)

    def get_num_prefix_items(self) -> int:
        return max((len(part.prefix_items) for part in self.parts), default=0)

    def get_item_schema(self, index: int) -> Conjunction:
        return _drop_unconstrained(
            [
                part.prefix_items[index] if index < len(part.prefix_items) else part.items
                for part in self.parts
            ]
        )

    def get_number_schema(self) -> Schema:
        """Return the merged numeric keywords of all parts."""
        schema: Schema = {"type": self.type}
        for keyword, select, values in (
            ("minimum", max, [part.minimum for part in self.parts]),
            ("exclusiveMinimum", max, [part.exclusive_minimum for part in self.parts]),
            ("maximum", min, [part.maximum for part in self.parts]),
            ("exclusiveMaximum", min, [part.exclusive_maximum for part in self.parts]),
        ):
            if bounds := [value for value in values if value is not None]:
                schema[keyword] = select(bounds)
        if steps := [Fraction(str(part.multiple_of)) for part in self.parts if part.multiple_of]:
            numerators, denominators = zip(*(step.as_integer_ratio() for step in steps), strict=True)
            try:
                schema["multipleOf"] = math.lcm(*numerators) / math.gcd(*denominators)
            except OverflowError:
                raise UnsupportedGrammarError(
                    'the values of "multipleOf" have no common multiple in a double'
                ) from None
        return schema

    def allows_size(self, size: int) -> bool:
        return self.min_size <= size and (self.max_size is None or size <= self.max_size)


def _drop_unconstrained(subschemas: list[Any]) -> Conjunction:
    return tuple(subschema for subschema in subschemas if subschema is not True and subschema != {})


def _is_in_range(value: float, schema: Schema) -> bool:
    return bool(
        schema.get("minimum", -math.inf) <= value <= schema.get("maximum", math.inf)
        and schema.get("exclusiveMinimum", -math.inf) < value < schema.get("exclusiveMaximum", math.inf)
        and ("multipleOf" not in schema or Fraction(str(value)) % Fraction(str(schema["multipleOf"])) == 0)
    )


def _has_empty_range(schema: Schema) -> bool:
    low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    open_low, open_high = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    return bool(low > high or open_low >= min(high, open_high) or low >= open_high)


class SchemaResolver:
    """Resolve a schema from `simplify_schema`. Methods raise `UnsupportedGrammarError`.

    If `lenient`, unsupported keywords are ignored and `oneOf` is read as `anyOf`. Composition can make
    the work exponential in the schema's size, so it is limited to `max_steps`. If `skip_malformed`,
    a keyword with an invalid value is ignored too, so that a parser can use the types declared beside it.
    """

    def __init__(
        self, schema: Schema, *, lenient: bool, max_steps: int, skip_malformed: bool = False
    ) -> None:
        self.root: Conjunction = (schema, {"type": "object"})
        self.lenient = lenient
        self.remaining_steps = max_steps
        self._skip_malformed = skip_malformed
        self._references = ReferenceIndex(schema)
        # Keyed by the ids of subschemas, which `root` and `_keywords` keep alive.
        self._keywords: dict[int, SchemaKeywords] = {}
        self._alternatives: dict[frozenset[int], list[SchemaAlternative]] = {}
        self._errors: dict[frozenset[int], str] = {}
        self._pattern_matchers: dict[str, PatternMatcher] = {}

    def get_alternatives(self, conjunction: Conjunction) -> list[SchemaAlternative]:
        """Return the satisfiable alternatives. Equal conjunctions give identical objects."""
        key = frozenset(map(id, conjunction))
        if key in self._alternatives:
            return self._alternatives[key]
        if key in self._errors:
            raise UnsupportedGrammarError(self._errors[key])
        try:
            candidates = [
                (alternative, choices)
                for parts, choices in self._expand(conjunction)
                for alternative in self._split_by_type(parts)
            ]
            # A recursive reference finds this provisional entry, and assumes that it is satisfiable.
            self._alternatives[key] = [alternative for alternative, _ in candidates]
            candidates = [pair for pair in candidates if self._is_satisfiable(pair[0])]
            self._alternatives[key] = [alternative for alternative, _ in candidates]
            if not self.lenient:
                self._check_disjoint([pair for pair in candidates if pair[1]])
        except UnsupportedGrammarError as error:
            self._alternatives.pop(key, None)
            if self.remaining_steps >= 0:  # Otherwise a caller with a larger step budget may succeed.
                self._errors[key] = str(error)
            raise
        return self._alternatives[key]

    def get_property_schema(self, alternative: SchemaAlternative, name: str) -> Conjunction:
        self.count_steps(1 + len(alternative.parts))
        patterns = [pattern for pattern in alternative.get_key_patterns() if self._matches(pattern, name)]
        return alternative.get_property_schema(name, tuple(patterns))

    def is_valid(self, value: Any, conjunction: Conjunction) -> bool:
        """Return whether `value` satisfies `conjunction`, ignoring `format`."""
        return not conjunction or any(
            self._is_instance(value, alternative) for alternative in self.get_alternatives(conjunction)
        )

    def count_steps(self, num_steps: int) -> None:
        self.remaining_steps -= num_steps
        if self.remaining_steps < 0:
            raise UnsupportedGrammarError('its "anyOf", "oneOf" and "allOf" expand to too many combinations')

    def _read_keywords(self, subschema: Any) -> SchemaKeywords:
        if id(subschema) not in self._keywords:
            if self._skip_malformed:
                self._keywords[id(subschema)] = _read_valid_keywords(subschema)
                return self._keywords[id(subschema)]
            if not isinstance(subschema, dict):
                raise UnsupportedGrammarError(
                    f"a schema must be an object or a boolean, not {json.dumps(subschema)[:100]}"
                )
            if not self.lenient and (unsupported := subschema.keys() & _UNSUPPORTED_KEYWORDS):
                raise UnsupportedGrammarError(f'"{min(unsupported)}" is not supported')
            try:
                self._keywords[id(subschema)] = msgspec.convert(subschema, SchemaKeywords)
            except msgspec.ValidationError as error:
                raise UnsupportedGrammarError(str(error)[:500]) from error
        return self._keywords[id(subschema)]

    def _expand(self, conjunction: Conjunction) -> Iterator[tuple[tuple[SchemaKeywords, ...], _Choices]]:
        """Yield the disjunctive normal form: one entry per choice of options in `anyOf` and `oneOf`."""
        # Each entry holds the subschemas still to read, those read, the unions still to choose from
        # with the id of each `oneOf`, and the choices made.
        stack: list[tuple[list[Any], dict[int, SchemaKeywords], list[tuple[list[Any], int | None]], _Choices]]
        stack = [([*reversed(conjunction)], {}, [], {})]
        min_remaining_steps = self.remaining_steps - _MAX_EXPANSION_STEPS
        while stack:
            pending, parts, unions, choices = stack.pop()
            while pending and pending[-1] is not False:
                if (subschema := pending.pop()) is True or id(subschema) in parts:
                    continue
                part = parts[id(subschema)] = self._read_keywords(subschema)
                self.count_steps(1 + len(part.all_of))
                pending += reversed(part.all_of)
                if part.ref is not None:
                    with suppress(UnsupportedGrammarError) if self._skip_malformed else nullcontext():
                        pending.append(self._references.resolve(part.ref, subschema))
                if part.any_of is not None:
                    unions.append((part.any_of, None))
                if part.one_of is not None:
                    unions.append((part.one_of, id(subschema)))
            if pending:
                continue
            if not unions:
                yield tuple(parts.values()), choices
                continue
            options, one_of_id = unions.pop()
            for index, option in reversed([*enumerate(options)]):
                self.count_steps(1 + len(parts) // 16)
                if self.remaining_steps < min_remaining_steps:
                    raise UnsupportedGrammarError('"anyOf" and "oneOf" give one value too many alternatives')
                chosen = choices if one_of_id is None else choices | {one_of_id: index}
                stack.append(([option], parts.copy(), unions.copy(), chosen))

    def _split_by_type(self, parts: tuple[SchemaKeywords, ...]) -> Iterator[SchemaAlternative]:
        types = set(_ALL_TYPES).intersection(*(part.get_types() for part in parts))
        enums = [part.enum for part in parts if part.enum is not None]
        # Python's `True == 1` does not hold in JSON, so values are compared together with their types.
        typed_enums = [{(_get_type(value), value): value for value in enum} for enum in enums]
        self.remaining_steps -= sum(map(len, enums)) // 16
        values = (
            [value for key, value in typed_enums[0].items() if all(key in s for s in typed_enums)]
            if enums
            else []
        )
        types &= (
            set(map(_get_type, values)) if enums else types - ({"integer"} if "number" in types else set())
        )
        for json_type in _ALL_TYPES:
            if json_type not in types:
                continue
            alternative = SchemaAlternative(json_type, parts)
            if enums:
                alternative.constants = [
                    value
                    for value in values
                    if _get_type(value) == json_type and self._satisfies_scalar_keywords(value, alternative)
                ]
            elif json_type in ("null", "boolean"):
                alternative.constants = [None] if json_type == "null" else [True, False]
            yield alternative

    def _is_satisfiable(self, alternative: SchemaAlternative) -> bool:
        """Return False only if no value is valid. A contradictory `pattern` or `multipleOf` is missed."""
        if alternative.constants is not None:
            return bool(alternative.constants)
        if alternative.type in ("integer", "number"):
            return not _has_empty_range(alternative.get_number_schema())
        if not alternative.allows_size(alternative.min_size):
            return False
        if alternative.type == "array":
            indexes = range(min(alternative.min_size, alternative.get_num_prefix_items() + 1))
            return all(self.get_alternatives(alternative.get_item_schema(index)) for index in indexes)
        if alternative.type != "object":
            return True

        def allows_property(name: str) -> bool:
            return bool(self.get_alternatives(self.get_property_schema(alternative, name)))

        num_required = len(alternative.required)
        if not alternative.allows_size(max(num_required, alternative.min_size)):
            return False
        return all(map(allows_property, alternative.required)) and (
            alternative.min_size <= num_required
            or bool(
                alternative.get_key_patterns() or self.get_alternatives(alternative.get_property_schema(None))
            )
            or alternative.min_size <= sum(map(allows_property, alternative.get_property_names()))
        )

    def _check_disjoint(self, candidates: list[tuple[SchemaAlternative, _Choices]]) -> None:
        """A grammar can enforce `oneOf` only as `anyOf`, which is equivalent if no two options overlap."""
        for (first, first_choices), (second, second_choices) in combinations(candidates, 2):
            self.count_steps(1)
            if all(second_choices.get(key, index) == index for key, index in first_choices.items()):
                continue
            if first.constants is not None or second.constants is not None:
                finite, other = (first, second) if first.constants is not None else (second, first)
                overlaps = any(self._is_instance(value, other) for value in finite.constants or ())
            elif first.type == second.type or {first.type, second.type} == {"integer", "number"}:
                overlaps = self._is_satisfiable(SchemaAlternative(first.type, first.parts + second.parts))
            else:
                overlaps = False
            if overlaps:
                raise UnsupportedGrammarError(f'two options of a "oneOf" may match the same {first.type}')

    def _is_instance(self, value: Any, alternative: SchemaAlternative) -> bool:
        self.count_steps(1)
        json_type = _get_type(value)
        if json_type != alternative.type and (json_type, alternative.type) != ("integer", "number"):
            return False
        if alternative.constants is not None:
            self.remaining_steps -= len(alternative.constants) // 64
            return value in alternative.constants
        if isinstance(value, list):
            return alternative.allows_size(len(value)) and all(
                self.is_valid(item, alternative.get_item_schema(index)) for index, item in enumerate(value)
            )
        if isinstance(value, dict):
            return (
                alternative.allows_size(len(value))
                and alternative.required.keys() <= value.keys()
                and all(
                    self.is_valid(value[name], self.get_property_schema(alternative, name)) for name in value
                )
            )
        return self._satisfies_scalar_keywords(value, alternative)

    def _satisfies_scalar_keywords(self, value: Any, alternative: SchemaAlternative) -> bool:
        if isinstance(value, str):
            return alternative.allows_size(len(value)) and all(
                self._matches(part.pattern, value) for part in alternative.parts if part.pattern is not None
            )
        return alternative.type not in ("integer", "number") or _is_in_range(
            value, alternative.get_number_schema()
        )

    def _matches(self, pattern: str, text: str) -> bool:
        self.count_steps(4 + len(text) // 4)
        if pattern not in self._pattern_matchers:
            self.count_steps(_PATTERN_COMPILE_STEPS)
            self._pattern_matchers[pattern] = PatternMatcher(pattern)
        return self._pattern_matchers[pattern].matches(text)
