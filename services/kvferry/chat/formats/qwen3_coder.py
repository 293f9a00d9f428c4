"""Qwen3-Coder and Qwen3.5.

<tool_call>
<function=dock>
<parameter=berth>
17
</parameter>
</function>
</tool_call>
"""

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import CallableTools, ToolFormat
from kvferry.chat.formats.tagged import TaggedWriter
from kvferry.chat.formats.tagged_call import ArgumentsParser
from kvferry.chat.lark import LarkBuilder, write_literal
from kvferry.chat.scanner import OutputScanner, Parse

_END_VALUE = "\n</parameter>"


class Qwen3CoderToolFormat(ToolFormat):
    name = "qwen3_coder"
    signature = ("<tool_call>", "<function=", "<parameter=")

    def write_call_grammar(self, lark: LarkBuilder, name: str, resolver: SchemaResolver) -> str:
        writer = TaggedWriter(
            lark,
            resolver,
            key_start=write_literal("<parameter="),
            write_key=lambda terminal: lark.add_terminal(rf'({terminal}) ">\n"'),
            value_end=_END_VALUE,
            gap=write_literal("\n"),
            end=write_literal("</function>\n"),
        )
        head = write_literal(f"\n<function={name}>\n")
        return f"{head} {writer.write_arguments()} {lark.write_tag('</tool_call>')}"

    def parse_call(self, scanner: OutputScanner, buffer: EventBuffer, tools: CallableTools) -> Parse[None]:
        yield from scanner.read_until("<function=")
        name, _ = yield from scanner.read_until(">")
        arguments = ArgumentsParser(buffer, name, tools.get_resolver(name))
        while (yield from scanner.read_until("<parameter=", "</function>"))[1] == "<parameter=":
            key, _ = yield from scanner.read_until(">\n")
            yield from arguments.parse_value(scanner, key, _END_VALUE)
        arguments.close()
        yield from scanner.read_until("</tool_call>")


FORMAT = Qwen3CoderToolFormat()
