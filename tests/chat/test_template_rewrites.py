"""Every message, call and tool reaches the prompt at its turn, whatever the template would do with it."""

import sys

import pytest
from transformers import AutoTokenizer

from benchmarks import template_differential
from kvferry.chat import prompt_builder
from kvferry.chat.renderer import ConversationRenderer
from kvferry.chat.request import Message, ToolCall
from kvferry.chat.template import ChatTemplate
from kvferry.core.errors import RequestError
from tests.support.chat_models import DOCK_TOOL, PLAIN_TEMPLATE, TEMPLATES, make_user_message

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
ENDING = "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"


def create_template(condition="true", turn=TURN, header=""):
    return (
        header
        + "{% for m in messages %}{% if "
        + condition
        + " %}"
        + turn
        + "{% endif %}{% endfor %}"
        + ENDING
    )


def create_rejecting_template(condition):
    return (
        "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )


SYSTEM_TEXTS = "messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list"
TEMPLATE_KINDS = TEMPLATES | {
    "last_system": create_template("m.role != 'system'", header="{{ " + SYSTEM_TEXTS + " | last }}"),
    "hoisted_system": create_template("m.role != 'system'", header="{{ " + SYSTEM_TEXTS + " | join('\n') }}"),
    "first_system": create_template("m.role != 'system' or loop.first"),
    "no_system": create_template("m.role != 'system'"),
    "first_developer": create_template("m.role != 'developer' or loop.first"),
    "alternating": create_rejecting_template("m.role != loop.cycle('user', 'assistant')") + PLAIN_TEMPLATE,
    "last_message": create_template("loop.last"),
    "needs_tool_list": "{% for tool in tools %}{% endfor %}" + PLAIN_TEMPLATE,
    "needs_reasoning": create_rejecting_template("m.role == 'assistant' and m.reasoning_content is undefined")
    + PLAIN_TEMPLATE,
    "splits_reasoning": create_template(
        turn=TURN.replace("m.content", "m.content.split('</think>')[-1] | trim")
    ),
    "no_text_with_calls": TEMPLATES["llama3"].replace(
        "{{ m.content }}", "{{ m.content if not m.tool_calls }}"
    ),
    "first_call": TEMPLATES["hermes"].replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    "first_tool": TEMPLATES["hermes"].replace("tool in tools", "tool in tools[:1]"),
}


def create_message(role, content, **fields):
    return Message(role=role, content=content, **fields)


@pytest.mark.parametrize("kind", TEMPLATE_KINDS)
def test_generated_histories_equal_transformers_or_differ_by_a_rule(kind):
    report = template_differential.check_template(TEMPLATE_KINDS[kind], range(25))
    assert report.mismatches == []
    num_rejected = report.case_counts.total() - report.case_counts["same"] - report.case_counts["rewritten"]
    # A transcript is one user message, so it has no assistant message to continue.
    continuations = [template_differential.generate_request(i).continue_final_message for i in range(25)]
    assert num_rejected == (sum(continuations) if kind == "last_message" else 0)


def test_the_differential_command_fails_if_a_prompt_is_not_verified(tmp_path, monkeypatch, capsys):
    (tmp_path / "last_system.jinja").write_text(TEMPLATE_KINDS["last_system"])
    monkeypatch.setattr(sys, "argv", ["template_differential", str(tmp_path), "--histories", "20"])
    assert template_differential.main() == 0
    monkeypatch.setattr(ConversationRenderer, "_confirm_dropped", lambda *arguments: set())
    assert template_differential.main() == 1
    assert "the prompt drops" in capsys.readouterr().out


def test_all_system_rules_and_tools_reach_a_template_that_shows_its_last_system_message(make_model):
    messages = [
        create_message("system", "Speak Danish."),
        create_message("developer", "Be brief."),
        make_user_message("Go"),
    ]
    prompt = make_model(TEMPLATE_KINDS["last_system"]).render_prompt(messages, tools=(DOCK_TOOL,))
    assert prompt.startswith("Speak Danish.\n\nBe brief.\n\nYou can call these tools:")
    assert '"name": "dock"' in prompt


@pytest.mark.parametrize(
    "kind", ["hoisted_system", "last_system", "first_system", "first_developer", "alternating"]
)
@pytest.mark.parametrize("precedes_user", [True, False])
def test_a_later_developer_message_stays_at_its_turn(make_model, kind, precedes_user):
    model, messages = (
        make_model(TEMPLATE_KINDS[kind]),
        [create_message("system", "Be brief."), make_user_message("Go")],
    )
    previous_prompt = model.render_prompt(messages)
    for fuel in ("90%", "60%", "30%"):
        turn = [create_message("developer", f"Fuel at {fuel}"), make_user_message("Status?")]
        messages += [create_message("assistant", "Fine"), *(turn if precedes_user else reversed(turn))]
        prompt = model.render_prompt(messages)
        assert prompt.startswith(previous_prompt)
        assert fuel in prompt.removeprefix(previous_prompt)
        previous_prompt = prompt


def test_a_dropped_message_is_detected_though_its_text_occurs_elsewhere(make_model):
    messages = [create_message("system", "user"), make_user_message("user")]
    assert "user\nuser\n\nuser<|im_end|>" in make_model(TEMPLATE_KINDS["no_system"]).render_prompt(messages)


def test_a_drop_that_depends_on_the_text_is_detected(make_model):
    model = make_model(create_template("m.role != 'system' or m.content | length < 10"))
    assert "system\nBe brief." in model.render_prompt(
        [create_message("system", "Be brief."), make_user_message("Go")]
    )
    assert "user\nSpeak only Danish.\n\nGo" in model.render_prompt(
        [create_message("system", "Speak only Danish."), make_user_message("Go")]
    )


def test_text_dropped_under_every_rewrite_is_reported_by_message_index(make_model):
    with pytest.raises(RequestError, match=r"drops the text of message 0 \(user\)"):
        make_model("Hello").prepare([make_user_message("Go")])


def test_template_exception_is_reported(make_model):
    with pytest.raises(RequestError, match="refused the request: no"):
        make_model(create_rejecting_template("'Go' in m.content") + PLAIN_TEMPLATE).prepare(
            [create_message("system", "A"), make_user_message("Go")]
        )


def test_text_that_loses_its_provenance_is_not_rewritten(make_model):
    model = make_model(create_template(turn=TURN.replace("m.content", "m.content | list | join")))
    messages = [create_message("system", "A"), make_user_message("B")]
    assert model.render_prompt(messages) == make_model(create_template()).render_prompt(messages)


def test_inline_reasoning_of_an_earlier_turn_is_dropped_as_in_transformers(make_model):
    model = make_model(TEMPLATE_KINDS["splits_reasoning"])
    turns = [("user", "Hi"), ("assistant", "<think>Old.</think>Hello."), ("user", "Again")]
    expected = AutoTokenizer.from_pretrained(model.directory).apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        add_generation_prompt=True,
        return_dict=False,
    )
    assert list(model.prepare([create_message(*turn) for turn in turns]).tokens) == expected
    assert "Old." not in model.codec.detokenize(expected)


def test_a_reasoning_tag_in_an_argument_does_not_truncate_a_call_written_as_text(make_model):
    call = ToolCall("1", "label", '{"text": "</think>"}')
    messages = [
        make_user_message("Go"),
        create_message("assistant", "", tool_calls=(call,)),
        create_message("tool", "ok"),
    ]
    prompt = make_model(TEMPLATE_KINDS["splits_reasoning"]).render_prompt(messages)
    assert r'{"name": "label", "arguments": {"text": "<\/think>"}}' in prompt


def test_calls_are_parsed_in_the_format_that_the_prompt_describes(make_model):
    model = make_model(TEMPLATES["glm"].replace("{% if tools %}", "{% if tools and not hide_tools %}"))
    fields = {"tools": (DOCK_TOOL,), "chat_template_kwargs": {"hide_tools": True}}
    assert "You can call these tools" in model.render_prompt(**fields)
    output = '<tool_call>\n{"name": "dock", "arguments": {"berth": 4}}\n</tool_call>'
    assert model.decode_output(output, **fields).calls == [("dock", {"berth": 4})]


def test_a_growing_conversation_is_rendered_once_for_each_request(make_model, monkeypatch):
    model, message_counts, render = make_model(TEMPLATE_KINDS["alternating"]), [], ChatTemplate.render

    def record_render(template, variables):
        message_counts.append(len(variables["messages"]))
        return render(template, variables)

    turn = [
        create_message("assistant", "Fine"),
        make_user_message("Status?"),
        create_message("developer", "Fuel is low"),
    ]
    messages = [
        create_message("system", "A"),
        create_message("developer", "B"),
        make_user_message("Go"),
        *turn * 2,
    ]
    model.prepare(messages)
    monkeypatch.setattr(ChatTemplate, "render", record_render)
    for turn_count in (1, 2, prompt_builder._MAX_OUTLINE_MESSAGES):
        model.prepare(messages + turn * turn_count)
    assert len(message_counts) == 3
