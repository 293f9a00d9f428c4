"""JSON Schema's `pattern`, as a grammar terminal and as a predicate."""

import json
import re
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvferry.chat.lark import UnsupportedGrammarError, write_regex

# Client patterns are matched in the gateway, so matching is linear-time and has a low fuel limit.
_LIMITS = LLParserLimits(initial_lexer_fuel=50_000, step_lexer_fuel=50_000, verbose_errors=False)
_MAX_PATTERN_CHARS = 4096
_ATOM = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


def write_search_terminal(pattern: str) -> str:
    """Return a terminal for any text that contains a match of `pattern`."""
    options: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(atom)
    terminals = []
    for atoms in options:
        anchors_start, anchors_end = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        body = "".join(atoms[anchors_start : len(atoms) - anchors_end])
        terminals.append(f"{'' if anchors_start else '(?s:.*)'}(?:{body}){'' if anchors_end else '(?s:.*)'}")
    return write_regex("|".join(terminals))


@cache
def _get_byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class PatternMatcher:
    """Matches with llguidance, so that it agrees with the grammar and never backtracks."""

    def __init__(self, pattern: str) -> None:
        if len(pattern) > _MAX_PATTERN_CHARS:
            raise UnsupportedGrammarError(f'a "pattern" is longer than {_MAX_PATTERN_CHARS} characters')
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        self._pattern = pattern
        self._matcher = LLMatcher(_get_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)

    def matches(self, text: str) -> bool:
        token_ids = list(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
        num_valid_tokens = self._matcher.validate_tokens(token_ids)
        if self._matcher.is_error():
            raise UnsupportedGrammarError(
                f'"pattern" {self._pattern[:100]!r}: {self._matcher.get_error()[:300]}'
            )
        return num_valid_tokens == len(token_ids)
