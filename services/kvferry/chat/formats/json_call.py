"""The parser for a tool call that is written as one JSON object."""

from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.scanner import OutputScanner, Parse


def parse_members(scanner: OutputScanner, buffer: EventBuffer, name: str | None = None) -> Parse[None]:
    """Parse up to the object's closing brace, forwarding the arguments verbatim."""
    buffered_arguments: list[str] = []  # arguments that come before the name
    has_arguments = False
    if name:
        buffer.start_call(name)
    while True:
        yield from scanner.skip_characters(" \t\r\n,")
        if not (yield from scanner.consume_literal('"')):
            break
        key, _ = yield from scanner.read_until('"')
        yield from scanner.skip_characters(" \t\r\n:")
        if key == "name" and name is None and (yield from scanner.consume_literal('"')):
            name, _ = yield from scanner.read_until('"')
            buffer.start_call(name)
            if buffered_arguments:
                buffer.add_arguments("".join(buffered_arguments))
        elif key in ("arguments", "parameters") and not has_arguments and scanner.text.startswith("{"):
            has_arguments = True
            yield from scanner.stream_json_value(
                buffered_arguments.append if name is None else buffer.add_arguments
            )
        elif scanner.text.startswith(("{", "[", '"')):
            yield from scanner.stream_json_value(lambda text: None)
        else:
            yield from scanner.skip_characters("+-.0123456789Eaeflnrstu")
        if has_arguments:
            buffer.end_call()
    if (yield from scanner.consume_literal("}")) and not has_arguments:
        buffer.add_arguments("{}")
        buffer.end_call()
