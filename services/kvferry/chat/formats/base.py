"""The interface of a tool call format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.lark import LarkBuilder, UnsupportedGrammarError
from kvferry.chat.request import Tool
from kvferry.chat.scanner import OutputScanner, Parse
from kvferry.chat.schema import make_arguments_schema

MAX_PARSER_STEPS = 50_000  # for one operation on a schema: parsers run on the event loop


class CallableTools:
    """The tools that a request may call. Each schema is read once, for all calls of all choices."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.names = self._tools.keys()
        self._resolvers: dict[str, SchemaResolver] = {}

    def get_resolver(self, name: str) -> SchemaResolver:
        """Return the tool's resolver. It allows any arguments for an unknown tool or unexpandable schema."""
        if name not in self._resolvers:
            self._resolvers[name] = SchemaResolver({}, lenient=True, max_steps=MAX_PARSER_STEPS)
            with suppress(KeyError, UnsupportedGrammarError, RecursionError):
                schema = make_arguments_schema((self._tools[name].parameters or {}) | {"type": "object"})
                resolver = SchemaResolver(
                    schema, lenient=True, max_steps=MAX_PARSER_STEPS, skip_malformed=True
                )
                resolver.get_alternatives(resolver.root)
                self._resolvers[name] = resolver
        return self._resolvers[name]


class ToolFormat(ABC):
    """`write_call_grammar` and `parse_call` both cover one call, from just after its opener to its end."""

    name: str
    signature: tuple[str, ...]  # A template that contains all of these strings uses the format.
    openers: tuple[str, ...] = ("<tool_call>",)  # The first is the default.
    tags: tuple[str, ...] = ("<tool_call>", "</tool_call>")  # each may be a control token
    calls_precede_text = False  # a call can only come at the start of the answer
    single_call = False

    @abstractmethod
    def write_call_grammar(self, lark: LarkBuilder, name: str, resolver: SchemaResolver) -> str:
        """Match a call of the tool `name` under `resolver`, or raise `UnsupportedGrammarError`."""

    @abstractmethod
    def parse_call(
        self, scanner: OutputScanner, buffer: EventBuffer, tools: CallableTools
    ) -> Parse[None]: ...

    def write_opener(self, lark: LarkBuilder, allows_text: bool) -> str:
        """Match the opener of a call at the start of the answer."""
        return lark.write_tag(self.openers[0])

    def write_text_terminal(self, lark: LarkBuilder) -> str:
        """Return the body of a terminal for text that contains no call."""
        return lark.write_text_without(self.openers[0])
