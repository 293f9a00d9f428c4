"""GLM-4.5 and later. Up to GLM-4.6 there is a newline between the elements.

<tool_call>dock<arg_key>berth</arg_key><arg_value>17</arg_value></tool_call>
"""

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import CallableTools, ToolFormat
from kvferry.chat.formats.tagged import TaggedWriter
from kvferry.chat.formats.tagged_call import ArgumentsParser
from kvferry.chat.lark import LarkBuilder, write_literal
from kvferry.chat.scanner import OutputScanner, Parse


class GlmToolFormat(ToolFormat):
    name = "glm"
    tags = (*ToolFormat.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, gap: str) -> None:
        self.signature = ("<tool_call>", f"</arg_key>{gap}<arg_value>")
        self._gap = write_literal(gap) if gap else ""

    def write_call_grammar(self, lark: LarkBuilder, name: str, resolver: SchemaResolver) -> str:
        def write_key(terminal: str) -> str:
            return (
                f"{lark.write_until_tag('</arg_key>', terminal)} {self._gap} {lark.write_tag('<arg_value>')}"
            )

        writer = TaggedWriter(
            lark,
            resolver,
            key_start=lark.write_tag("<arg_key>"),
            write_key=write_key,
            value_end="</arg_value>",
            gap=self._gap and f"{self._gap}?",  # Ling's template has no newline between two arguments
            end=lark.write_tag("</tool_call>"),
        )
        return f"{write_literal(name)} {self._gap} {writer.write_arguments()}"

    def parse_call(self, scanner: OutputScanner, buffer: EventBuffer, tools: CallableTools) -> Parse[None]:
        name, tag = yield from scanner.read_until("<arg_key>", "</tool_call>")
        arguments = ArgumentsParser(buffer, name.strip(), tools.get_resolver(name.strip()))
        while tag == "<arg_key>":
            key, _ = yield from scanner.read_until("</arg_key>")
            yield from scanner.read_until("<arg_value>")
            yield from arguments.parse_value(scanner, key, "</arg_value>")
            _, tag = yield from scanner.read_until("<arg_key>", "</tool_call>")
        arguments.close()


FORMATS = (GlmToolFormat(gap=""), GlmToolFormat(gap="\n"))
