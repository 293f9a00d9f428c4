"""Llama 3.1 to 3.3. The whole answer is one call, sometimes after `<|python_tag|>`.

{"name": "dock", "parameters": {"berth": 17}}
"""

from kvferry.chat.alternatives import SchemaResolver
from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import CallableTools, ToolFormat
from kvferry.chat.formats.json_call import parse_members
from kvferry.chat.json_grammar import JsonWriter
from kvferry.chat.lark import ANY_TEXT, LarkBuilder, write_literal
from kvferry.chat.scanner import OutputScanner, Parse

_PYTHON_TAG = "<|python_tag|>"  # a special token, so the parser never sees it


class Llama3ToolFormat(ToolFormat):
    name = "llama3_json"
    signature = ("<|start_header_id|>", '"parameters"')
    openers = ('{"name": "', '{"type": "function", "name": "')
    tags = ()
    calls_precede_text = single_call = True

    def write_opener(self, lark: LarkBuilder, allows_text: bool) -> str:
        prefix = f"{lark.write_tag(_PYTHON_TAG)}? " if lark.is_control_token(_PYTHON_TAG) else ""
        heads = [opener.removesuffix('"') for opener in self.openers]
        if allows_text:
            return f"{prefix}({' | '.join(lark.write_leading_tag(head, True) for head in heads)})"
        # These are the lexemes of a JSON answer, so an answer with the same prefix remains possible.
        return prefix + " ".join(map(write_literal, ["{", '"name"', ": "]))

    def write_call_grammar(self, lark: LarkBuilder, name: str, resolver: SchemaResolver) -> str:
        head = " ".join(map(write_literal, [f'"{name}"', ", ", '"parameters"', ": "]))
        return f'{head} {JsonWriter(lark, resolver).write_arguments()} "}}"'

    def write_text_terminal(self, lark: LarkBuilder) -> str:
        return rf"{ANY_TEXT} & ~(/\s*/ ({' | '.join(map(write_literal, self.openers))}) {ANY_TEXT})"

    def parse_call(self, scanner: OutputScanner, buffer: EventBuffer, tools: CallableTools) -> Parse[None]:
        for name in tools.names:
            for key in ("parameters", "arguments"):
                if (yield from scanner.consume_literal(f'{name}", "{key}"')):
                    scanner.text = f'"{key}"{scanner.text}'
                    return (yield from parse_members(scanner, buffer, name))
        buffer.add_text(self.openers[0])  # a JSON answer that only starts like a call
        yield from scanner.stream_remaining(buffer.add_text)


FORMAT = Llama3ToolFormat()
