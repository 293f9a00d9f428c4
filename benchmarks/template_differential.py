"""Compare kvferry's prompts with those of transformers, for every chat template in a directory.

    python -m benchmarks.template_differential DIRECTORY [--histories N] [--seed N] [--verbose]

Each generated history must give the same text and control tokens as in transformers, or differ by the
rules in docs/reference/chat-templates.md. The exit status is 1 otherwise. A rewrite is accepted only if
transformers gives kvferry's prompt for the rewritten history, and refuses, drops or moves text without that
rewrite. Control tokens are the tags in a template's output, as no tokenizer comes with the template.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import tokenizers
from msgspec import Struct
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from kvferry.chat.formats import detect_tool_format
from kvferry.chat.prompt_builder import PromptBuilder
from kvferry.chat.renderer import IncompletePromptError
from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from kvferry.chat.rewrites import (
    SYSTEM_ROLES,
    ChatHistory,
    Rewrite,
    rename_developer_role,
    write_tools_as_text,
)
from kvferry.chat.template import ChatTemplate
from kvferry.core.errors import RequestError, StartupError

NAMED_TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
TAG = re.compile(r"<[^<>\s\"'=\\{}]+>|\[/?[A-Z_]+\]")
# Every generated string has a unique marker. Only reasoning, marked "thought", may be absent from a prompt.
MARKER = re.compile(r"(?:text|tool|value)\d+x")
END_MARKER = "END_OF_FINAL_MESSAGE"
CLIENT_NAME = re.compile(r"\d+x|berth|note|required")


class MismatchError(Exception):
    pass


def generate_request(seed: int, suffix: str = "") -> GenerationRequest:
    """A random history. `suffix` is appended to the text of each message that is not the assistant's."""
    rng, numbers = random.Random(seed), count()

    def create_text(kind: str = "text") -> str:
        return rng.choice(["{}", "{}.", " {} é港\n", 'Say "{}"\n\nnow']).format(f"{kind}{next(numbers)}x")

    def create_system_messages(counts: list[int]) -> Iterator[Message]:
        for _ in range(rng.choice(counts)):
            yield Message(role=rng.choice(["system", "system", "developer"]), content=create_text() + suffix)

    def create_reply(content: str, calls: tuple[ToolCall, ...] = ()) -> Message:
        style, thought = rng.choice(["none", "none", "inline", "separate"]), create_text("thought")
        if style == "inline":
            content = f"<think>\n{thought}\n</think>\n\n{content}"
        reasoning = thought if style == "separate" else None
        return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls)

    properties = {
        "berth": {"type": "integer", "description": "A number"},
        "note": {"type": "string", "description": "Any text"},
    }
    schema = {"type": "object", "properties": properties, "required": ["berth"]}
    tools = tuple(
        Tool(name=f"tool{next(numbers)}x", description=f"text{next(numbers)}x", parameters=schema)
        for _ in range(rng.choice([0, 0, 1, 2]))
    )
    messages = list(create_system_messages([0, 1, 1, 1, 2, 3]))
    for turn in range(rng.randint(1, 3)):
        if turn:
            messages += [create_reply(create_text()), *create_system_messages([0, 0, 0, 0, 0, 1])]
        messages += [
            Message(role="user", content=create_text() + suffix) for _ in range(rng.choice([1] * 7 + [2]))
        ]
        messages += create_system_messages([0] * 7 + [1])
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = tuple(
                ToolCall(
                    f"call{next(numbers):05}",
                    rng.choice(tools).name,
                    json.dumps({"berth": 4, "note": f"value{next(numbers)}x"}),
                )
                for _ in range(rng.choice([1, 1, 2, 3]))
            )
            messages.append(create_reply(rng.choice(["", create_text()]), calls))
            messages += [
                Message(role="tool", content=create_text() + suffix, tool_call_id=c.id) for c in calls
            ]
            messages += create_system_messages([0] * 7 + [1])
    continues = rng.random() < 0.2
    if continues:
        messages.append(create_reply(create_text()))
    thinking = rng.choice([None, True, False])
    return GenerationRequest(
        messages=tuple(messages), tools=tools, continue_final_message=continues, thinking=thinking
    )


class Reference:
    """Render prompts with transformers, for one template."""

    def __init__(self, source: str) -> None:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        self._tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=source, **NAMED_TOKENS
        )

    def render_unchecked_continuation(
        self, request: GenerationRequest, rewrites: Sequence[Rewrite]
    ) -> str | None:
        """Skip transformers' check that the final message is verbatim, if it has inline reasoning."""
        *earlier, final = request.messages
        if "</think>" not in final.content:
            return None
        messages = (*earlier, replace(final, content=f"{final.content}{END_MARKER} "))
        complete = replace(
            request, messages=messages, continue_final_message=False, add_generation_prompt=False
        )
        prompt, _, rest = (self.render(complete, rewrites) or "").rpartition(END_MARKER)
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def render(self, request: GenerationRequest, rewrites: Sequence[Rewrite] = ()) -> str | None:
        """Return the prompt, or None if transformers raises."""
        history = ChatHistory(list(request.messages), request.tools)
        for rewrite in rewrites:
            history = rewrite(history)
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
            }
            for t in history.tools
        ]
        thinking = request.thinking
        try:
            prompt = self._tokenizer.apply_chat_template(
                [self._get_message_data(message, history.has_empty_fields) for message in history.messages],
                tools=tools if tools or history.has_empty_fields else None,
                tokenize=False,
                add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
                continue_final_message=request.continue_final_message,
                **({} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}),
            )
        except Exception:  # a template may raise anything
            return None
        return str(prompt)

    @staticmethod
    def _get_message_data(message: Message, has_empty_fields: bool) -> dict[str, Any]:
        calls = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": json.loads(c.arguments)},
            }
            for c in message.tool_calls
        ]
        data = {"role": message.role, "content": message.content, "reasoning": message.reasoning}
        data |= {"tool_calls": calls, "tool_call_id": message.tool_call_id}
        defaults = {"content": ""} | (
            {"reasoning": ""} if has_empty_fields and message.role == "assistant" else {}
        )
        return defaults | {key: value for key, value in data.items() if value}


def find_defect(request: GenerationRequest, prompt: str | None) -> str | None:
    """Describe what `prompt` lacks, from its text alone and independently of kvferry's verification."""
    if prompt is None:
        return "is refused"
    prompt = prompt.lower()
    if missing := [
        marker for marker in MARKER.findall(repr((request.messages, request.tools))) if marker not in prompt
    ]:
        return f"drops {missing[0]}"
    first_turn = next(i for i, message in enumerate(request.messages) if message.role not in SYSTEM_ROLES)
    markers = [
        (m.role, found[0]) for m in request.messages[first_turn:] if (found := MARKER.search(m.content))
    ]
    for (first_role, first), (second_role, second) in pairwise(markers):
        if {first_role, second_role} & set(SYSTEM_ROLES) and prompt.find(first) > prompt.find(second):
            return f"puts {second} before {first}"
    return None


class TemplateChecker:
    def __init__(self, source: str, seeds: Sequence[int]) -> None:
        self._source, self._reference = source, Reference(source)
        prompts = [self._reference.render(generate_request(seed)) or "" for seed in seeds]
        tags = {"<think>", "</think>", *TAG.findall("\n".join([source, *prompts]))}
        self._tags = sorted(
            (tag for tag in tags if not CLIENT_NAME.search(tag)), key=lambda tag: (-len(tag), tag)
        )
        pattern = "|".join(map(re.escape, self._tags))
        self._control_regex = re.compile(f"({pattern})")
        self._prompt_builder = PromptBuilder(ChatTemplate(source, NAMED_TOKENS, pattern))

    def check_history(self, seed: int) -> list[str]:
        """Return the rules by which the prompts differ. Raise `MismatchError` if none applies."""
        request = generate_request(seed)
        original = self._reference.render(request)
        try:
            rendered = self._prompt_builder.render(request, request.messages)
        except RequestError as error:
            if original is None:
                return ["refused by both"]
            if isinstance(error, IncompletePromptError) and find_defect(request, original):
                return ["refused, as the template drops text under every rewrite"]
            raise MismatchError(f"only kvferry refuses: {error}") from error
        prompt, rules = "".join(rendered.parts), []
        render_reference = self._reference.render
        expected = render_reference(request, rendered.rewrites)
        if expected is None and request.continue_final_message:
            rules.append("continuation of reformatted inline reasoning")
            render_reference = self._reference.render_unchecked_continuation
            expected = render_reference(request, rendered.rewrites)
        if expected is None or self._control_regex.split(expected) != rendered.parts:
            raise MismatchError(f"expected {expected!r}, got {rendered.parts!r}")
        self._check_injection(seed, rendered.parts[1::2])
        if defect := find_defect(request, prompt):
            raise MismatchError(f"the prompt {defect}: {prompt!r}")
        for rewrite in rendered.rewrites if prompt != original else ():
            without = render_reference(request, [r for r in rendered.rewrites if r is not rewrite])
            if without != prompt:
                if not (self._is_unconditional(rewrite) or find_defect(request, without)):
                    raise MismatchError(f"{rewrite.__name__} is not needed for {without!r}")
                rules.append(rewrite.__name__)
        return rules or (["same"] if prompt == original else [r.__name__ for r in rendered.rewrites])

    def _is_unconditional(self, rewrite: Rewrite) -> bool:
        if rewrite is rename_developer_role:
            return not re.search(r"""["']developer["']""", self._source)
        return rewrite is write_tools_as_text and detect_tool_format(self._source) is None

    def _check_injection(self, seed: int, expected_tokens: list[str]) -> None:
        """Tags in system, user and tool text must add no control token. A template may omit some."""
        tags = random.Random(seed).choices([tag for tag in self._tags if "think" not in tag], k=8)
        request = generate_request(seed, "".join(tags) + tags[0][:-1])
        tokens = self._prompt_builder.render(request, request.messages).parts[1::2]
        remaining_tokens = iter(expected_tokens)
        if not all(token in remaining_tokens for token in tokens):
            raise MismatchError(f"text with {tags} changes the control tokens {expected_tokens} to {tokens}")


class Report(Struct):
    case_counts: Counter[str]  # by outcome
    rule_counts: Counter[str]
    mismatches: list[str]


def check_template(source: str, seeds: Sequence[int]) -> Report:
    report = Report(Counter(), Counter(), [])
    try:
        checker = TemplateChecker(source, seeds)
    except StartupError as error:
        reference = Reference(source)
        if any(reference.render(generate_request(seed)) is not None for seed in seeds):
            return Report(Counter(mismatch=len(seeds)), Counter(), [str(error)])
        return Report(Counter({"refused by both": len(seeds)}), Counter(), [])
    for seed in seeds:
        try:
            rules = checker.check_history(seed)
        except (MismatchError, RequestError) as error:
            report.case_counts["mismatch"] += 1
            report.mismatches.append(f"seed {seed}: {error}")
            continue
        is_rewritten = not rules[0].startswith(("same", "refused"))
        report.case_counts["rewritten" if is_rewritten else rules[0]] += 1
        report.rule_counts.update(rules if is_rewritten else ())
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="contains *.jinja files")
    parser.add_argument("--histories", type=int, default=200, help="for each template")
    parser.add_argument("--seed", type=int, default=0, help="of the first history")
    parser.add_argument("--verbose", action="store_true", help="print every mismatch, not only the first")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.directory.glob("*.jinja"))):
        parser.error(f"{arguments.directory} contains no *.jinja file")
    if arguments.histories < 1:
        parser.error(f"--histories must be at least 1, not {arguments.histories}")
    case_counts, rule_counts = Counter[str](), Counter[str]()
    for path in paths:
        report = check_template(
            path.read_text("utf-8"), range(arguments.seed, arguments.seed + arguments.histories)
        )
        print(f"{path.stem}: {dict(report.case_counts.most_common())}", flush=True)
        for mismatch in report.mismatches[: None if arguments.verbose else 1]:
            print(f"    {mismatch}")
        case_counts += report.case_counts
        rule_counts += report.rule_counts
    print(f"\n{len(paths)} templates, {case_counts.total()} cases, {case_counts['mismatch']} mismatches")
    for name, case_count in [*case_counts.most_common(), *rule_counts.most_common()]:
        print(f"{case_count:8}  {name}")
    return int(case_counts["mismatch"] > 0)


if __name__ == "__main__":
    sys.exit(main())
