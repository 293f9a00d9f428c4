"""A builder for llguidance's Lark grammars."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from kvferry.chat.validator import find_grammar_error
from kvferry.core.constraint import DelimiterTag

ANY_TEXT = "/(?s:.*)/"
_MAX_CHARS = 16 << 20
_MAX_REPEAT_COUNT = 1 << 30  # Lark's repeat counts are 32-bit.


class UnsupportedGrammarError(Exception):
    """The grammar cannot be built. The message names the offending keyword or syntax."""


def write_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def write_regex(pattern: str) -> str:
    r"""Return a terminal for `pattern`. As in JSON Schema, `\d` and `\w` match ASCII only."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise UnsupportedGrammarError("the pattern ends in a lone backslash")
    return f"/{regex_to_lark(pattern, 'dw')}/"


def write_repeat(expression: str, min_count: int, max_count: int | None) -> str:
    if max_count == 0:
        return ""
    is_unbounded = max_count is None or max_count > _MAX_REPEAT_COUNT
    return f"{expression}{{{min_count},{'' if is_unbounded else max_count}}}"


class LarkBuilder:
    """Accumulate the rules of one grammar. Methods return expressions for use in other rules."""

    def __init__(self, get_tag: Callable[[str], DelimiterTag]) -> None:
        self._get_tag = get_tag
        self._rules: dict[tuple[str, str], str] = {}
        self._num_declared_rules = 0
        self._definitions: list[str] = []  # The definitions of declared rules.
        self._num_chars = 0
        self._nested_grammars: list[dict[str, Any]] = []

    def add_rule(self, body: str, options: str = "") -> str:
        self._count_chars(body)
        return self._rules.setdefault((options, body), f"r{len(self._rules)}")

    def declare_rule(self) -> str:
        """Reserve the name of a recursive or parametric rule, to be passed to `define_rule`."""
        self._num_declared_rules += 1
        return f"d{self._num_declared_rules}"

    def define_rule(self, head: str, body: str) -> None:
        self._count_chars(body)
        self._definitions.append(f"{head}: {body}\n")

    def _count_chars(self, body: str) -> None:
        self._num_chars += len(body)
        if self._num_chars > _MAX_CHARS:
            raise UnsupportedGrammarError("its grammar would be too large")

    def add_terminal(self, body: str) -> str:
        """Add one lexeme whose `body` is a regular expression in Lark's syntax."""
        if ("", body) not in self._rules:
            self._count_chars(body)
        return self._rules.setdefault(("", body), f"T{len(self._rules)}")

    def is_control_token(self, tag: str) -> bool:
        return self._get_tag(tag).is_control

    def write_tag(self, tag: str) -> str:
        return f"<[{self._get_tag(tag).token_ids[0]}]>" if self.is_control_token(tag) else write_literal(tag)

    def write_until_tag(self, tag: str, text: str = ANY_TEXT) -> str:
        """Match `text`, up to and including the first `tag` that follows a match of it."""
        if self.is_control_token(tag):
            return f"{self.add_terminal(text)} {self.write_tag(tag)}"
        return self.add_rule(f"({text}) {write_literal(tag)}", "[lazy]")

    def write_leading_tag(self, tag: str, allows_text: bool) -> str:
        """Match `tag` after whitespace, which is unbounded only if free text is allowed too."""
        return self.write_spaced_tag(tag, None if allows_text else 4)

    def write_spaced_tag(self, tag: str, max_space_chars: int | None) -> str:
        space = rf"/[ \t\r\n]{{1,{max_space_chars or ''}}}/"
        if self.is_control_token(tag):
            return f"{space}? {self.write_tag(tag)}"
        return self.add_rule(f"{space}? {write_literal(tag)}", "[lazy]")

    def write_text_without(self, tag: str, text: str = ANY_TEXT) -> str:
        """Return the body of a terminal for `text` that does not contain `tag`."""
        return (
            text
            if self.is_control_token(tag)
            else f"({text}) & ~({ANY_TEXT} {write_literal(tag)} {ANY_TEXT})"
        )

    def write_json(self, schema: dict[str, Any], *, unicode_escapes: bool = False) -> str:
        """Match JSON with the fixed spacing of chat templates, which prevents unbounded whitespace."""
        options = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": ": ",
            "json_allow_general_unicode_escapes": unicode_escapes,
        }
        return self.add_rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def add_nested_grammar(self, grammar: str) -> str:
        """Embed `grammar` with its own namespace and its own `%ignore`."""
        name = f"nested{len(self._nested_grammars)}"
        self._nested_grammars.append({"name": name, "lark_grammar": grammar})
        return f"@{name}"

    def check_expression(
        self, build: Callable[["LarkBuilder"], str], tokenizer: LLTokenizer | None = None
    ) -> None:
        """Compile an expression in a separate grammar, so that an error can be attributed to it."""
        trial = LarkBuilder(self._get_tag)
        trial.build_grammar(build(trial), tokenizer)

    def build_grammar(self, start: str, tokenizer: LLTokenizer | None = None) -> str:
        """Return the validated grammar, or raise `UnsupportedGrammarError` or `GrammarLimitError`."""
        rules = "".join(f"{name}{options}: {body}\n" for (options, body), name in self._rules.items())
        rules += "".join(self._definitions)
        grammar = json.dumps(
            {"grammars": [{"lark_grammar": f"start: {start}\n{rules}"}, *self._nested_grammars]}
        )
        if (error := find_grammar_error(grammar, tokenizer)) is not None:
            # Numbered lines quote the generated grammar, not the text that the client sent.
            lines = [line.strip() for line in error.splitlines() if not line.lstrip()[:1].isdigit()]
            reason = " ".join(line for line in lines if line.strip("^"))
            reason = reason or error.partition("\n")[0]
            raise UnsupportedGrammarError(reason.rpartition("failed to compile JSON schema: ")[2][:500])
        return grammar
