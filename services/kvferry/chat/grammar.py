"""The grammar of a whole output: reasoning, then an answer or tool calls. It must match `parser.py`."""

import re
from collections.abc import Callable

import msgspec
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import GrammarParser, gbnf_to_lark, is_lark_syntax, resolve
from msgspec import Struct

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.formats.base import ToolFormat
from kvferry.chat.lark import ANY_TEXT, LarkBuilder, UnsupportedGrammarError, write_literal, write_regex
from kvferry.chat.parser import REASONING_SEPARATOR, THINK_END, THINK_START, ThinkingState
from kvferry.chat.request import OutputFormat, Tool
from kvferry.chat.schema import MAX_DEPTH, Schema, is_too_deep, make_arguments_schema, simplify_schema
from kvferry.chat.validator import MAX_COMPILE_S, GrammarLimitError, get_cpu_time
from kvferry.core.constraint import DelimiterTag
from kvferry.core.errors import RequestError

_MAX_SCHEMA_STEPS = 500_000  # Per tool.
_MAX_TRAILING_CHARS = 48  # Above 30, so that the matcher's lexer slices make the first masks cheap.


class GrammarSpec(Struct, frozen=True, kw_only=True):
    """Every input of a grammar, apart from the tool format."""

    thinking: ThinkingState
    tools: tuple[Tool, ...]  # The tools that the model may call.
    calls_forbidden: bool
    call_required: bool
    single_call: bool
    output_format: OutputFormat | None


class GrammarWriter:
    """Build grammars, and raise `RequestError` for any that a worker could not compile."""

    def __init__(self, get_tag: Callable[[str], DelimiterTag], tokenizer: Callable[[], LLTokenizer]) -> None:
        self._get_tag = get_tag
        self._tokenizer = tokenizer

    def write(self, spec: GrammarSpec, tool_format: ToolFormat) -> str:
        try:
            return self._write_grammar(spec, tool_format)
        except (UnsupportedGrammarError, GrammarLimitError) as error:
            raise RequestError(f"the tools and the response format are too complex: {error}") from error

    def _write_grammar(self, spec: GrammarSpec, tool_format: ToolFormat) -> str:
        lark, deadline = LarkBuilder(self._get_tag), get_cpu_time() + MAX_COMPILE_S
        has_text = not (spec.call_required or spec.output_format)
        if spec.call_required:
            answers = []
        elif spec.output_format:
            answers = [self._write_checked_format(lark, spec.output_format)]
        else:
            answers = [
                lark.add_terminal(tool_format.write_text_terminal(lark) if spec.calls_forbidden else ANY_TEXT)
            ]
        calls = []
        for tool in spec.tools:
            calls.append(self._write_call(lark, tool_format, tool, spec.call_required))
            if get_cpu_time() > deadline:
                raise UnsupportedGrammarError(f"they take more than {MAX_COMPILE_S} s to compile")
        if calls:
            call = lark.add_rule(" | ".join(calls))
            follows_text = has_text and not tool_format.calls_precede_text
            opening = (
                lark.write_until_tag(tool_format.openers[0])
                if follows_text
                else tool_format.write_opener(lark, has_text)
            )
            further_calls = "" if spec.single_call else _write_after_call(lark, tool_format, call)
            answers.append(f"{opening} {call} {further_calls}")
        start = answer = lark.add_rule(" | ".join(answers))
        if spec.thinking != "off":
            # The free-text terminal already matches the newlines after the reasoning.
            separator = "" if has_text else r"/\n{1,2}/?"
            if spec.output_format and not spec.output_format.is_json:
                separator = write_literal(REASONING_SEPARATOR)
            start = f"{lark.write_until_tag(THINK_END)} {separator} {answer}"
            if spec.thinking == "optional":
                start = f"{lark.write_leading_tag(THINK_START, has_text)} {start} | {answer}"
        return lark.build_grammar(start)

    def _write_call(self, lark: LarkBuilder, tool_format: ToolFormat, tool: Tool, required: bool) -> str:
        """Write a call of `tool`. Unless `required` or `tool.strict`, fall back to weaker enforcement."""
        _check_depth(tool.parameters, f"the schema of tool {tool.name!r}", "tools")

        def write_validated_call(schema: Schema, lenient: bool) -> str:
            resolver = SchemaResolver(schema, lenient=lenient, max_steps=_MAX_SCHEMA_STEPS)
            try:
                lark.check_expression(
                    lambda trial: tool_format.write_call_grammar(trial, tool.name, resolver)
                )
            except RecursionError as error:
                raise UnsupportedGrammarError("its required properties are nested too deeply") from error
            resolver.remaining_steps = _MAX_SCHEMA_STEPS
            return tool_format.write_call_grammar(lark, tool.name, resolver)

        for lenient in (False, True):
            try:
                return write_validated_call(make_arguments_schema(tool.parameters), lenient)
            except UnsupportedGrammarError as error:
                if required or tool.strict:
                    message = f"the schema of tool {tool.name!r} cannot be enforced: {error}"
                    raise RequestError(message, param="tools") from error
        return write_validated_call({"type": "object"}, True)

    def _write_checked_format(self, lark: LarkBuilder, output_format: OutputFormat) -> str:
        try:
            # Only a client-supplied grammar can reference tokens, which needs the tokenizer to validate.
            references_tokens = output_format.kind in ("lark", "gbnf") and "<" in output_format.spec
            lark.check_expression(
                lambda trial: _write_output_format(trial, output_format),
                self._tokenizer() if references_tokens else None,
            )
        except UnsupportedGrammarError as error:
            message = f"the {output_format.kind} response format cannot be enforced: {error}"
            raise RequestError(message, param="response_format") from error
        return _write_output_format(lark, output_format)


def _write_after_call(lark: LarkBuilder, tool_format: ToolFormat, call: str) -> str:
    """Write further calls, then a short text, at whose first character the parser ends the output.

    If text were masked here, a model that prefers text would be forced into another call. The whitespace
    before a call may be as long as that text, so no call that the parser reads is unconstrained.
    """
    opener = lark.write_spaced_tag(tool_format.openers[0], _MAX_TRAILING_CHARS)
    return f"({opener} {call})* /(?s:.{{1,{_MAX_TRAILING_CHARS}}})/?"


def _write_output_format(lark: LarkBuilder, output_format: OutputFormat) -> str:
    kind, spec = output_format.kind, output_format.spec
    if kind == "json":
        return lark.write_json({"type": "object"})
    if not spec or isinstance(spec, str) == (kind == "choice"):
        raise UnsupportedGrammarError("it is empty, or of the wrong type")
    if not isinstance(spec, str):
        return lark.add_terminal(" | ".join(map(write_literal, spec)))
    if kind == "regex":
        return write_regex(spec)
    try:
        if kind != "json_schema":
            return lark.add_nested_grammar(
                spec if kind == "lark" or is_lark_syntax(spec) else _convert_gbnf(spec)
            )
        schema = msgspec.json.decode(spec, type=dict | bool)
    except Exception as error:  # the GBNF converter raises plain exceptions
        raise UnsupportedGrammarError(str(error)[:500]) from error
    _check_depth(schema, "the response format's schema", "response_format")
    if schema is False:
        raise UnsupportedGrammarError("no value satisfies it")
    return lark.write_json({} if schema is True else simplify_schema(schema))


def _convert_gbnf(gbnf: str) -> str:
    """Convert GBNF to Lark, making a non-recursive root one lexeme, as the converter does other rules."""
    rules, lark = GrammarParser().parse(gbnf), gbnf_to_lark(gbnf)
    resolve(rules)
    if not rules["start"].alternatives.is_terminal():
        return lark
    return re.sub("(?m)^start:", "start: WHOLE__ROOT\nWHOLE__ROOT:", lark, count=1)


def _check_depth(schema: object, description: str, param: str) -> None:
    if is_too_deep(schema):
        raise RequestError(f"{description} is nested more than {MAX_DEPTH} levels deep", param=param)
