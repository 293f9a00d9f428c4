"""Tool call formats. A new format needs one module and one entry in `_FORMATS`."""

from kvferry.chat.formats import glm, hermes, llama3, qwen3_coder
from kvferry.chat.formats.base import ToolFormat

_FORMATS = (
    *glm.FORMATS,
    qwen3_coder.FORMAT,
    hermes.FORMAT,  # after the formats that also use its tags
    llama3.FORMAT,
)


def detect_tool_format(template_source: str) -> ToolFormat | None:
    source = template_source.replace("\\n", "\n").replace('\\"', '"')
    return next(
        (tool_format for tool_format in _FORMATS if all(text in source for text in tool_format.signature)),
        None,
    )
