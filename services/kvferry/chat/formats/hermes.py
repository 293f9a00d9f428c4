"""The format of Hermes, Qwen2.5 and Qwen3, and the fallback for templates without tool support.

<tool_call>
{"name": "dock", "arguments": {"berth": 17}}
</tool_call>
"""

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import CallableTools, ToolFormat
from kvferry.chat.formats.json_call import parse_members
from kvferry.chat.json_grammar import JsonWriter
from kvferry.chat.lark import LarkBuilder, write_literal
from kvferry.chat.scanner import OutputScanner, Parse


class HermesToolFormat(ToolFormat):
    name = "hermes"
    signature = ("<tool_call>", '"arguments"')

    def write_call_grammar(self, lark: LarkBuilder, name: str, resolver: SchemaResolver) -> str:
        head = write_literal(f'\n{{"name": "{name}", "arguments": ')
        return (
            rf'{head} {JsonWriter(lark, resolver).write_arguments()} "}}\n" {lark.write_tag("</tool_call>")}'
        )

    def parse_call(self, scanner: OutputScanner, buffer: EventBuffer, tools: CallableTools) -> Parse[None]:
        space = yield from scanner.skip_characters()
        if not (yield from scanner.consume_literal("{")):
            if scanner.text:
                buffer.add_text(f"<tool_call>{space}")
            return
        yield from parse_members(scanner, buffer)
        yield from scanner.read_until("</tool_call>")


FORMAT = HermesToolFormat()
