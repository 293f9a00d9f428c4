"""`reasoning_effort` is mapped to the nearest level that the template supports."""

import pytest

from kvferry.chat.effort import EFFORT_LEVELS
from kvferry.core.errors import RequestError

REJECTS_OTHERS = (
    "{% if enable_thinking is not false %}{% set level = reasoning_effort | default('xhigh') %}"
    "{% if level not in ('xhigh', 'medium', 'low') %}{{ raise_exception('bad level ' ~ level) }}{% endif %}"
    "{{ level }}{% endif %}"
)
DEFAULTS_TO_MAX = "{{ 'high' if reasoning_effort == 'high' else 'max' }}"
UNNAMED_DEFAULT = "{{ 'Most' if reasoning_effort == 'max' else 'Usual' }}"
OTHER_VARIABLE = "{{ {'low': 1, 'high': 2}[thinking_effort] + 0 }}"
NEEDS_CONSISTENCY = (
    "{% set level = reasoning_effort | default('off') %}"
    "{% if level not in (['low', 'high'] if enable_thinking else ['off']) %}{{ raise_exception('conflict') }}"
    "{% endif %}{{ level }}"
)


def render_level(make_model, source, effort, **fields):
    return (
        make_model(source + "{{ messages[0].content }}")
        .render_prompt(reasoning_effort=effort, **fields)
        .removesuffix("Ahoy")
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (REJECTS_OTHERS, "low low medium xhigh xhigh xhigh"),
        (DEFAULTS_TO_MAX, "high high high high max max"),
        (UNNAMED_DEFAULT, "Usual Usual Usual Usual Most Most"),
        (OTHER_VARIABLE, "1 1 2 2 2 2"),
        (NEEDS_CONSISTENCY, "low low high high high high"),
        ("{{ reasoning_effort }}", " ".join(EFFORT_LEVELS)),
    ],
)
def test_each_level_maps_to_the_nearest_known_level(make_model, source, expected):
    assert [render_level(make_model, source, level) for level in EFFORT_LEVELS] == expected.split()


def test_no_level_conflicts_with_thinking_that_is_off(make_model):
    assert render_level(make_model, REJECTS_OTHERS, "none") == ""
    assert render_level(make_model, NEEDS_CONSISTENCY, "high", thinking=False) == "off"
    assert (
        render_level(make_model, "{{ 'Off' if reasoning_effort == 'no_think' else 'On' }}", "none") == "Off"
    )


def test_other_values_and_template_kwargs_are_passed_unchanged(make_model):
    assert (
        render_level(make_model, DEFAULTS_TO_MAX, "low", chat_template_kwargs={"reasoning_effort": "low"})
        == "max"
    )
    with pytest.raises(RequestError, match="bad level ultra"):
        render_level(make_model, REJECTS_OTHERS, "ultra")
