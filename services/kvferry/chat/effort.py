"""Maps a request's `reasoning_effort` to the nearest level that the chat template supports."""

from typing import Any

from kvferry.chat.provenance import trust_text
from kvferry.chat.template import ChatTemplate
from kvferry.core.errors import RequestError

EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_OFF_LEVELS = ("none", "off", "no_think")  # templates' spellings of the API's "none"
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_UNKNOWN_LEVEL = "unknown_level"


class EffortMapper:
    """Renders every level once, with thinking on and off, to find those that the template distinguishes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._variable = next((name for name in _VARIABLES if name in template.variable_names), None)
        self._known_levels = {thinking: self._find_known_levels(thinking) for thinking in (True, False)}
        off_levels = (level for level in _OFF_LEVELS if level in template.constants)
        self._off_level = next((level for level in off_levels if self._render_level(level, False)), None)

    def get_variables(self, effort: str | None, thinking: bool) -> dict[str, Any]:
        """Return the template variable for `effort`, if any. A value outside `EFFORT_LEVELS` is unchanged."""
        if effort is None or self._variable is None:
            return {}
        if effort == "none":
            level = None if thinking else self._off_level
        elif effort in EFFORT_LEVELS:
            index = EFFORT_LEVELS.index(effort)
            descending_levels = reversed(self._known_levels[thinking])  # a tie goes to the higher level
            level = min(
                descending_levels, key=lambda known: abs(EFFORT_LEVELS.index(known) - index), default=None
            )
        else:
            return {self._variable: effort}
        return {self._variable: trust_text(level)} if level else {}

    def _find_known_levels(self, thinking: bool) -> list[str]:
        fallback = self._render_level(_UNKNOWN_LEVEL, thinking)
        prompts = {level: self._render_level(level, thinking) for level in EFFORT_LEVELS}
        accepted = [level for level in EFFORT_LEVELS if prompts[level] is not None]
        fallback_levels = {level for level in accepted if prompts[level] == fallback}
        if len(fallback_levels) == len(EFFORT_LEVELS):
            return accepted
        # The branch for any other value has the level that the template names, or else counts as "medium".
        default_levels = fallback_levels & self._template.constants or {"medium"}
        return [level for level in accepted if level not in fallback_levels or level in default_levels]

    def _render_level(self, level: str, thinking: bool) -> str | None:
        """Return a sample prompt, or None if the template rejects `level`."""
        if self._variable is None:
            return None
        variables = {
            "messages": [{"role": "user", "content": "Hello"}],
            "add_generation_prompt": True,
            "enable_thinking": thinking,
            "thinking": thinking,
            self._variable: level,
        }
        try:
            return self._template.render(variables)
        except RequestError:
            return None
