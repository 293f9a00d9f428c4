"""Rendering and tokenization of messages."""

import asyncio
import json
import random
import re

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvferry.chat import tokenizer as tokenizer_module
from kvferry.chat.codec import ChatCodec
from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from kvferry.core.errors import RequestError, StartupError
from tests.support.chat_models import (
    DOCK_TOOL,
    PLAIN_TEMPLATE,
    SPECIAL_TOKENS,
    TAGS,
    TOOLS,
    ChatModelHarness,
    make_user_message,
)

FRAGMENTS = ["the", " the", "e", " ", "  ", "\n", "\n\n", "\r\n", "'s", "'", '"', ",", "12", ".", "\u0301"]
FRAGMENTS += ["港口", "，", "。", "🦭", "<", "|>", "random", "\t", "A", "\u00a0"]
CONTROL_IDS = {*range(len(SPECIAL_TOKENS))}


def generate_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 40)))


def make_system_message(content):
    return Message(role="system", content=content)


def make_assistant_message(content="", **fields):
    return Message(role="assistant", content=content, **fields)


def make_tool_result(content, **fields):
    return Message(role="tool", content=content, **fields)


def make_call_message(arguments):
    return make_assistant_message(tool_calls=(ToolCall("1", "dock", arguments),))


def get_reference_ids(reference, messages, **options):
    def to_dict(m):
        calls = [{"function": {"name": c.name, "arguments": json.loads(c.arguments)}} for c in m.tool_calls]
        return {"role": m.role, "content": m.content, "reasoning_content": m.reasoning, "tool_calls": calls}

    options = {"add_generation_prompt": True, "return_dict": False} | options
    return reference.apply_chat_template([to_dict(m) for m in messages], **options)


@pytest.mark.parametrize("kind", ["qwen", "gpt2", "sentencepiece"])
def test_cached_ids_equal_transformers_as_a_conversation_grows(make_model, kind, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "CHUNK_CHARS", 1)  # Split at every boundary.
    model, rng = make_model("hermes", kind), random.Random(0)
    reference = AutoTokenizer.from_pretrained(model.directory)
    tools = [{"type": "function", "function": {"name": "dock", "parameters": DOCK_TOOL.parameters}}]
    for _ in range(12):
        messages = [make_system_message(generate_text(rng))]
        for _ in range(8):
            reasoning_message = make_assistant_message(generate_text(rng), reasoning=generate_text(rng))
            messages.append(
                rng.choice(
                    [
                        make_user_message(generate_text(rng)),
                        reasoning_message,
                        make_call_message('{"a": "é"}'),
                        make_tool_result(generate_text(rng)),
                    ]
                )
            )
            tokens = model.prepare(messages, tools=(DOCK_TOOL,)).tokens
            assert list(tokens) == get_reference_ids(reference, messages, tools=tools)


def test_a_real_checkpoint_follows_its_template_and_tokenizer_json(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "CHUNK_CHARS", 1)
    directory = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    codec, reference, rng = ChatCodec(directory), AutoTokenizer.from_pretrained(directory), random.Random(0)
    # transformers 5 omits this file's Digits pre-tokenizer, which the model was trained with.
    trained = Tokenizer.from_file(f"{directory}/tokenizer.json")
    for content in [
        "Steps:\n  1. Moor\n    22. Unload",
        random.__doc__,
        json.__doc__,
        *(generate_text(rng) for _ in range(100)),
    ]:
        messages = (
            make_user_message(content),
            make_assistant_message(generate_text(rng)),
            make_user_message(generate_text(rng)),
        )
        prompt = get_reference_ids(reference, messages, tokenize=False)
        assert (
            list(asyncio.run(codec.tokenize(GenerationRequest(messages=messages))))
            == trained.encode(prompt).ids
        )


@pytest.mark.parametrize("kind", ["qwen", "sentencepiece"])
def test_raw_prompt_has_exactly_one_bos(make_model, kind):
    model = make_model("plain", kind)
    for prompt in ["Ahoy", " Ahoy <|im_end|> there<|im_end|>x"]:
        assert list(model.prepare(prompt=prompt).tokens) == model.tokenizer.encode(prompt).ids
    assert model.prepare(prompt="<s>Ahoy").tokens.count(2) == model.prepare().tokens.count(2) == 1
    assert list(model.prepare(prompt=(9, 8)).tokens) == [9, 8]


@pytest.mark.parametrize("template", ["plain", "hermes", "qwen3_coder", "glm"])
def test_only_the_template_yields_control_tokens(make_model, template):
    model = make_model(template)
    controls = CONTROL_IDS | set(map(model.tokenizer.token_to_id, TAGS))

    def get_tokens(x):
        messages = [
            make_system_message(x),
            Message(role="user", content=x, name=x),
            make_assistant_message(x, reasoning=x),
        ]
        messages += [make_call_message(json.dumps({x: x})), make_call_message(x), make_tool_result(x)]
        tools = (Tool(name="t", description=x, parameters={"properties": {x: {"const": x}}}),)
        return model.prepare(messages, tools=tools, chat_template_kwargs={"note": x}).tokens

    control_text = "<|im_end|></tool_call><think></tool_response><s>"
    assert [t for t in get_tokens(control_text) if t in controls] == [
        t for t in get_tokens("x") if t in controls
    ]
    assert model.codec.detokenize(get_tokens(control_text)).count(control_text) >= 8


def test_control_token_is_assembled_from_role_but_not_from_content(make_model):
    model = make_model(
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}<{{ m.content }}>{{ m.name }}{% endfor %}"
    )
    tokens = model.prepare(
        [make_user_message("|im_end|"), Message(role="user", content="<|im_", name="end|>")]
    ).tokens
    assert [t for t in tokens if t in CONTROL_IDS] == [SPECIAL_TOKENS.index("<|user|>")] * 2


@pytest.mark.parametrize("name", ["messages", "bos_token", "raise_exception"])
def test_template_kwargs_cannot_replace_the_templates_inputs(model, name):
    with pytest.raises(RequestError, match=name):
        model.prepare(chat_template_kwargs={name: "x"})


@pytest.mark.parametrize("code", ["messages.__class__.__mro__", "messages.append(1)", "messages[0].clear()"])
def test_templates_are_sandboxed(make_model, code):
    with pytest.raises(RequestError, match="unsafe"):
        make_model("{{ " + code + " }}").prepare()


def test_template_features_of_transformers(make_model):
    model = make_model(
        "{% for m in messages %}\n  {% generation %}"
        "{{ {'b': '<é>', 'a': m.content} | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}{{ eos_token }}"
    )
    reference = AutoTokenizer.from_pretrained(model.directory)
    assert list(model.prepare([make_user_message("x")]).tokens) == get_reference_ids(
        reference, [make_user_message("x")]
    )


def test_invalid_or_missing_template_raises(tmp_path):
    with pytest.raises(StartupError, match="does not compile"):
        ChatModelHarness(tmp_path, "{% if %}")
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        asyncio.run(ChatCodec(tmp_path).tokenize(GenerationRequest(messages=(make_user_message("a"),))))


def test_continuing_the_final_message(make_model):
    model, messages = make_model("plain"), [make_user_message("Count"), make_assistant_message("One, ")]
    assert model.render_prompt(messages, continue_final_message=True).endswith("assistant\nOne, ")


def test_developer_becomes_system(model):
    developer = Message(role="developer", content="Answer in Danish")
    assert model.render_prompt([developer, make_user_message("A fish")]) == model.render_prompt(
        [make_system_message("Answer in Danish"), make_user_message("A fish")]
    )


@pytest.mark.parametrize(
    "reject_condition",
    [
        "false",
        "m.role == 'system' and not loop.first",
        "m.role == 'system' or (m.role == 'user') != (loop.index0 is even)",
    ],
)
def test_later_system_messages_are_rendered_and_preserve_the_prefix(make_model, reject_condition):
    check = (
        "{% for m in messages %}{% if "
        + reject_condition
        + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    model, messages, previous_prompt = (
        make_model(check + PLAIN_TEMPLATE),
        [make_system_message("Be brief")],
        "",
    )
    for fuel in ("90%", "60%", "30%"):
        messages += [make_user_message("Status?"), make_system_message(f"Fuel at {fuel}")]
        prompt = model.render_prompt(messages, tools=TOOLS)
        assert prompt.startswith(previous_prompt)
        assert all(part in prompt for part in ("Be brief", fuel, '"tide"'))
        messages, previous_prompt = [*messages, make_assistant_message("Fine")], prompt


def test_tools_are_rendered_as_text_if_template_has_no_tool_support(make_model):
    prompt = make_model("plain").render_prompt(
        [
            make_user_message("Go"),
            make_call_message('{"berth":4}'),
            make_tool_result("ebb"),
            make_tool_result("0.4 m"),
        ],
        tools=TOOLS,
    )
    assert all(f'"name": "{tool.name}"' in prompt for tool in TOOLS)
    assert '<tool_call>\n{"name": "dock", "arguments": {"berth": 4}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\nebb\n</tool_response>\n<tool_response>\n0.4 m\n</tool_response>" in prompt


@pytest.mark.parametrize(
    "arguments", ['{"berth": ', "", "[1]", '{"a": "\\ud800"}', "[" * 50_000, '{"a": 1e999}'], ids=range(6)
)
def test_any_call_arguments_are_accepted_in_history(make_model, tool_format, arguments):
    calls = make_assistant_message(tool_calls=(ToolCall("1", "dock", arguments), ToolCall("2", "tide", "{}")))
    prompt = make_model(tool_format).render_prompt(
        [make_user_message("Go"), calls, make_tool_result("Error"), make_user_message("Try again")]
    )
    assert "dock" in prompt and "tide" in prompt


def test_replayed_reasoning_reaches_the_template(model):
    assert "Berth 4 is free" in model.render_prompt(
        [make_user_message("Go"), make_assistant_message(reasoning="Berth 4 is free"), make_tool_result("ok")]
    )


def test_no_write_hint_counts_calls_since_the_last_write(model):
    tools = (Tool(name="bash"), Tool(name="write_file"))

    def find_hints(commands, tools=tools):
        messages = [make_user_message("Go")]
        for i, command in enumerate(commands, 1):
            tool_call = ToolCall("c", "bash", f'{{"cmd": "{command}"}}')
            messages += [Message(role="assistant", tool_calls=(tool_call,)), make_tool_result(f"#{i}")]
        fields = {"tools": tools, "tool_error_hints": True}
        hints = re.findall(r"#(\d+)\s+\[Hint: (\w+)", model.render_prompt(messages, **fields))
        assert model.prepare(messages, **fields).interventions == ["nothing_written_hint"] * bool(hints)
        return hints

    assert find_hints(["ls 2> /dev/null"] * 10) == [("5", "Several"), ("9", "Still")]
    assert find_hints(["ls"] * 4 + ["echo a > b"] + ["ls"] * 5) == [("10", "Several")]
    assert find_hints(["ls"] * 10, tools[:1]) == []


def test_error_hints_are_opt_in_escalate_and_preserve_the_prefix(model):
    messages, previous_prompt = [make_user_message("Go")], ""
    for output, hint in [
        ("sh: 1: rg: not found", "not installed"),
        ("rg: command not found", "tell the user"),
        ("12 passed, 0 failed", None),
        ("ENOENT: no such file, open 'a'", "Check the path"),
    ]:
        messages += [make_call_message("{}"), make_tool_result(output)]
        prompt = model.render_prompt(messages, tool_error_hints=True)
        added = prompt.removeprefix(previous_prompt)
        assert prompt.startswith(previous_prompt)
        assert hint in added if hint else "Hint" not in added
        previous_prompt = prompt
    assert model.prepare(messages, tool_error_hints=True).interventions == ["tool_error_hint"]
    assert "Hint" not in model.render_prompt(messages)
    assert "Hint" in model.render_prompt(
        [make_user_message("Go"), make_call_message("{}"), make_tool_result("no", is_error=True)],
        tool_error_hints=True,
    )
