"""The grammar of an object's properties: in any order, each at most once, with all the required ones.

A parametric rule of llguidance carries a 64-bit integer. One bit records each property that has been
written, so the grammar's size is linear in the number of properties. Required properties get bits first.
Without a bit, a required property keeps its declared order, and an optional one may repeat. Either way,
writing one property never rules out another.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from functools import reduce
from itertools import combinations

from msgspec import Struct

from kvferry.chat.alternatives import Conjunction, SchemaAlternative, SchemaResolver
from kvferry.chat.lark import LarkBuilder, UnsupportedGrammarError, write_literal, write_repeat
from kvferry.chat.patterns import write_search_terminal

_NUM_PARAMETER_BITS = 64
_MAX_ROW_ITEMS = 1500  # llguidance fails during generation at 2,000 Earley items in one row
_ROW_ITEMS_PER_OBJECT = 6  # apart from those of its properties
_MAX_SHARED_NAMES = 512  # summed over a value's alternatives
_MAX_OVERLAPPING_PATTERNS = 4
_MAX_COUNT = 1 << 30  # more properties than any output has


class ObjectSyntax(ABC):
    """How a tool format writes an object. Attributes and results are grammar expressions."""

    before_first: str  # precedes the first property
    separator: str  # precedes each later property
    end: str
    any_key: str  # a terminal for the spelling of any property name

    def write_name(self, name: str) -> str:
        """Return a terminal for the encodings of the property name `name`."""
        return write_literal(name)

    @abstractmethod
    def write_key(self, terminal: str) -> str:
        """Match a key whose encoding matches `terminal`, up to the start of its value."""

    @abstractmethod
    def write_value(self, name: str | None, schema: Conjunction) -> str:
        """`name` is None for a property that the schema does not list."""


class _Properties(Struct):
    """One alternative's properties, as pairs of a key terminal and a value expression."""

    required: list[tuple[str, str]]
    optional: list[tuple[str, str]]
    unlisted: list[tuple[str, str]]
    # Bounds on the number of optional and unlisted properties.
    min_count: int
    max_count: int | None

    @property
    def num_counter_bits(self) -> int:
        return (self.max_count or self.min_count).bit_length()

    def split(self, num_bits: int) -> tuple[int, int]:
        """Return how many required and how many optional properties get one of `num_bits` bits."""
        capacity = max(num_bits - self.num_counter_bits, 0)
        num_required = min(len(self.required), capacity)
        return num_required, min(len(self.optional), capacity - num_required)

    def group_untracked(self, num_tracked_optional: int) -> dict[str, list[str]]:
        """Group the keys that may repeat by value expression, so that each group is one lexeme."""
        groups = defaultdict(list)
        for key, value in self.optional[num_tracked_optional:] + self.unlisted:
            groups[value].append(key)
        return groups

    def count_row_items(self, num_bits: int) -> int:
        num_required, num_optional = self.split(num_bits)
        return _ROW_ITEMS_PER_OBJECT + num_required + num_optional + len(self.group_untracked(num_optional))


class ObjectWriter:
    def __init__(self, lark: LarkBuilder, resolver: SchemaResolver, syntax: ObjectSyntax) -> None:
        self._lark = lark
        self._resolver = resolver
        self._syntax = syntax

    def write(self, alternatives: list[SchemaAlternative]) -> str:
        """Match the properties and the end of an object that satisfies one of `alternatives`."""
        own_names = [alternative.get_property_names() for alternative in alternatives]
        # An open alternative would otherwise let the properties of another repeat, as unlisted ones.
        shared_names = [*dict.fromkeys(name for names in own_names for name in names)]
        if len(shared_names) * len(alternatives) > _MAX_SHARED_NAMES:
            shared_names = []
        objects = [
            self._collect_properties(alternative, [*dict.fromkeys(names + shared_names)])
            for alternative, names in zip(alternatives, own_names, strict=True)
        ]
        for num_bits in (_NUM_PARAMETER_BITS, 16, 4, 0):
            if sum(properties.count_row_items(num_bits) for properties in objects) <= _MAX_ROW_ITEMS:
                return self._lark.add_rule(
                    " | ".join(self._write_object(properties, num_bits) for properties in objects)
                )
        raise UnsupportedGrammarError(
            f'one object has more than {_MAX_ROW_ITEMS} distinct "properties" and alternatives'
        )

    def _collect_properties(self, alternative: SchemaAlternative, names: list[str]) -> _Properties:
        resolver, syntax = self._resolver, self._syntax
        num_required = len(alternative.required)
        max_count = None if alternative.max_size is None else alternative.max_size - num_required
        properties = _Properties([], [], [], max(alternative.min_size - num_required, 0), max_count)
        keys = [syntax.write_name(name) for name in names]
        for name, key in zip(names, keys, strict=True):
            schema = resolver.get_property_schema(alternative, name)
            if name in alternative.required:
                properties.required.append((key, syntax.write_value(name, schema)))
            elif max_count != 0 and resolver.get_alternatives(schema):
                properties.optional.append((key, syntax.write_value(name, schema)))
        if max_count != 0:
            properties.unlisted = self._collect_unlisted(alternative, keys)
        if (max_count or 0) >= (_MAX_COUNT if properties.unlisted else len(properties.optional)):
            properties.max_count = None  # it cannot be exceeded
        return properties

    def _collect_unlisted(
        self, alternative: SchemaAlternative, listed_keys: list[str]
    ) -> list[tuple[str, str]]:
        """Return one entry for each set of `patternProperties` that a key can match."""
        patterns = {pattern: write_search_terminal(pattern) for pattern in alternative.get_key_patterns()}
        any_key = self._syntax.any_key
        if listed_keys:
            any_key += f" & ~({' | '.join(listed_keys)})"
        if patterns:  # they are matched against a key's spelling, which must then have no escapes
            any_key += r" & /[^\\]*/"
        max_num_matches = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
        unlisted = []
        for matched in (
            subset for size in range(max_num_matches + 1) for subset in combinations(patterns, size)
        ):
            self._resolver.count_steps(len(patterns))
            schema = alternative.get_property_schema(None, matched)
            if self._resolver.get_alternatives(schema):
                terms = [terminal if p in matched else f"~{terminal}" for p, terminal in patterns.items()]
                unlisted.append((" & ".join([any_key, *terms]), self._syntax.write_value(None, schema)))
        return unlisted

    def _write_object(self, properties: _Properties, num_bits: int) -> str:
        lark, syntax = self._lark, self._syntax
        num_required, num_optional = properties.split(num_bits)
        untracked = " | ".join(
            f"{syntax.write_key(' | '.join(keys))} {value}"
            for value, keys in properties.group_untracked(num_optional).items()
        )
        untracked = untracked and lark.add_rule(untracked)
        next_untracked = untracked and lark.add_rule(f"{syntax.separator} {untracked}")
        any_untracked = untracked and lark.add_rule(f"{next_untracked}*")
        ordered = [f"{syntax.write_key(key)} {value}" for key, value in properties.required[num_required:]]
        if ordered and properties.num_counter_bits:
            if not self._resolver.lenient:
                raise UnsupportedGrammarError(
                    '"minProperties" and "maxProperties" need an object with fewer properties'
                )
            properties.min_count, properties.max_count = 0, None
        ordered_text = f" {any_untracked} {syntax.separator} ".join(ordered)
        end = f"{ordered_text} {any_untracked} {syntax.end}" if ordered else syntax.end
        options = [] if properties.required or properties.min_count else [end]
        if num_required or num_optional:
            end = f"{syntax.separator} {end}" if ordered else end
            options += self._write_unordered(properties, num_bits, untracked, any_untracked, end)
        elif ordered:
            leading = untracked and f"({untracked} {syntax.separator})*"
            options.append(f"{syntax.before_first} {leading} {end}")
        elif untracked:
            max_count = properties.max_count and properties.max_count - 1
            others = write_repeat(next_untracked, max(properties.min_count - 1, 0), max_count)
            options.append(f"{syntax.before_first} {untracked} {others} {end}")
        if not options:
            raise UnsupportedGrammarError('no object satisfies "minProperties"')
        return " | ".join(options)

    def _write_unordered(
        self, properties: _Properties, num_bits: int, untracked: str, any_untracked: str, end: str
    ) -> list[str]:
        """Return the options for a non-empty object.

        From its lowest bit, the parameter holds the required properties, the optional ones and a counter.
        The rules are right-recursive, so unlisted properties, which may be many, are repeated with `*`
        unless they have to be counted.
        """
        lark, syntax = self._lark, self._syntax
        min_count, max_count = properties.min_count, properties.max_count
        num_required, num_optional = properties.split(num_bits)
        num_tracked = num_required + num_optional
        is_counted = properties.num_counter_bits > 0
        counter = f"[{num_tracked}:{num_tracked + properties.num_counter_bits}]"
        has_required = [f"is_ones([0:{num_required}])"] if num_required else []
        has_minimum = [f"ge({counter}, {min_count})"] if min_count else []
        below_maximum = [f"lt({counter}, {max_count})"] if max_count else []

        property_rule, after_property = lark.declare_rule(), lark.declare_rule()
        after_counted = after_property
        if is_counted:
            after_counted = lark.declare_rule()
            # Without a condition, llguidance makes the rule an alias and loses the increment.
            lark.define_rule(f"{after_counted}::_", f"{after_property}::incr({counter}) %if ge({counter}, 0)")

        options, continuations = [], [f"not({condition})" for condition in has_required]
        for bit, (key, value) in enumerate(
            properties.required[:num_required] + properties.optional[:num_optional]
        ):
            successor, conditions = (
                (after_property, []) if bit < num_required else (after_counted, below_maximum)
            )
            body = f"{syntax.write_key(key)} {value} {successor}::set_bit({bit})"
            options.append(_add_conditions(body, [f"bit_clear({bit})", *conditions]))
        if num_optional:
            has_optional_left = f"not(is_ones([{num_required}:{num_tracked}]))"
            continuations.append(_combine("and", [has_optional_left, *below_maximum]))
        if untracked and is_counted:
            continuations.append(f"lt({counter}, {max_count or min_count})")
            options.append(_add_conditions(f"{untracked} {after_counted}::_", continuations[-1:]))
        lark.define_rule(f"{property_rule}::_", " | ".join(options))

        next_property = _add_conditions(
            f"{syntax.separator} {property_rule}::_", [_combine("or", continuations)]
        )
        body = f"{next_property} | {_add_conditions(end, has_required + has_minimum)}"
        if untracked and not max_count:
            next_rule = lark.declare_rule()
            lark.define_rule(f"{next_rule}::_", body)
            body = _add_conditions(f"{any_untracked} {next_rule}::_", has_minimum)
            if min_count:
                body += f" | {next_rule}::_ %if lt({counter}, {min_count})"
        lark.define_rule(f"{after_property}::_", body)

        starts = [f"{syntax.before_first} {property_rule}::0"]
        if untracked and not is_counted:
            starts.append(f"{syntax.before_first} {untracked} {after_property}::0")
        return starts


def _combine(operator: str, conditions: list[str]) -> str:
    return reduce(lambda left, right: f"{operator}({left}, {right})", conditions)


def _add_conditions(body: str, conditions: list[str]) -> str:
    return f"{body} %if {_combine('and', conditions)}" if conditions else body
