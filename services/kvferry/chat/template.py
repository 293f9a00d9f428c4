"""A checkpoint's chat template. It renders the same text as in transformers, with provenance.

A control token is recognised only in text that the template itself wrote, so nothing that a client sends
becomes one, however the template splits, joins or transforms it.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes

from kvferry.chat.provenance import TrackedText, find_template_ranges, track_value, trust_text
from kvferry.chat.sandbox import TemplateSandbox
from kvferry.core.errors import RequestError, StartupError
from kvferry.core.tokenizer_utils import read_optional_json


def read_templates(directory: Path) -> dict[str, str]:
    """Return template sources by name. Most checkpoints have only "default"; some also have "tool_use"."""
    stored = read_optional_json(directory, "tokenizer_config.json").get("chat_template") or {}
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    sources: dict[str, str] = {"default": stored} if isinstance(stored, str) else stored
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return sources | {
        name: (directory / file).read_text("utf-8")
        for name, file in files.items()
        if (directory / file).exists()
    }


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], control_pattern: str) -> None:
        """`named_tokens` maps names such as `bos_token` to text; `control_pattern` matches control tokens."""
        self.source = source
        self._control_regex = re.compile(control_pattern)
        self._tokens = {name: trust_text(text) for name, text in named_tokens.items()}
        environment = TemplateSandbox()
        self.reserved_names = {
            "messages",
            "tools",
            "add_generation_prompt",
            *self._tokens,
            *environment.globals,
        }
        try:
            tree = environment.parse(source)
            self.variable_names = {node.name for node in tree.find_all(nodes.Name)}
            self.constants = {node.value for node in tree.find_all(nodes.Const)}
            self._compiled = environment.compile_tree(tree)
        except (jinja2.TemplateError, SyntaxError) as error:
            raise StartupError(f"the model's chat template does not compile: {error}") from error

    def render(self, variables: dict[str, Any]) -> TrackedText:
        try:
            return track_value(
                self._compiled.render({"tools": None, "documents": None} | variables | self._tokens)
            )
        except Exception as error:  # A template is third-party code that runs on client data.
            raise RequestError(f"the chat template refused the request: {error}", param="messages") from error

    def split_control_tokens(self, prompt: TrackedText) -> list[str]:
        """Split `prompt` into text, control token, text, ..., text."""
        text, offset = str.__str__(prompt), 0
        parts: list[str] = []
        for start, end in find_template_ranges(prompt):
            for token in self._control_regex.finditer(text, start, end):
                parts += text[offset : token.start()], token[0]
                offset = token.end()
        parts.append(text[offset:])
        return parts
