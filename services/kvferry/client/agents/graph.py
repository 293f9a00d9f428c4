"""Agents and the graph of their dependencies."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from graphlib import CycleError, TopologicalSorter

from kvferry.client.requests import ChatOptions

PLACEHOLDER = re.compile(r"\{\{([\w-]+(?:\.previous)?)\}\}", re.ASCII)
PREVIOUS = ".previous"
_NAME_PATTERN = re.compile(r"[\w-]{1,48}", re.ASCII)
_RESERVED_NAMES = ("question", "inputs")
Edge = tuple[str, str]  # The first agent's answer is an input of the second.


@dataclass(frozen=True)
class Agent:
    """`role` is its system message, and `template` the user's turn. In a template,

    - `{{question}}`, or the name of any other field of the task, is that text;
    - `{{solver}}` is the answer of the agent with that name in this round;
    - `{{solver.previous}}` is its answer in the previous round, or empty in the first round;
    - `{{inputs}}` is the answers from all incoming edges, each under a heading.

    `examples` are few-shot (user, assistant) pairs, inserted between the system message and the user turn.
    """

    name: str
    role: str = ""
    template: str = "{{question}}{{inputs}}"
    _: KW_ONLY
    examples: Sequence[tuple[str, str]] = ()
    options: ChatOptions = field(default_factory=ChatOptions)

    def __post_init__(self) -> None:
        if not _NAME_PATTERN.fullmatch(self.name) or self.name in _RESERVED_NAMES:
            reserved = " or ".join(_RESERVED_NAMES)
            raise ValueError(f"An agent's name takes 1 to 48 of A-Z, a-z, 0-9 and _-, and is not {reserved}.")


@dataclass(frozen=True)
class Graph:
    """`edges` carry answers within a round, and `previous` edges from one round to the next.

    The `decision` agent reads every agent's last answer. Without one, the last of `agents` answers.
    """

    agents: Sequence[Agent]
    edges: Sequence[Edge] = ()
    previous: Sequence[Edge] = ()
    _: KW_ONLY
    decision: Agent | None = None
    rounds: int = 1

    def __post_init__(self) -> None:
        names = [agent.name for agent in self.agents]
        if not names or self.rounds < 1:
            raise ValueError("A graph needs at least one agent and one round.")
        all_agents = [*self.agents, *filter(None, [self.decision])]
        if len({agent.name for agent in all_agents}) < len(all_agents):
            raise ValueError("Two agents have the same name.")
        if unknown := {name for edge in (*self.edges, *self.previous) for name in edge}.difference(names):
            raise ValueError(f"An edge names `{min(unknown)}`, which is not among the graph's agents.")
        try:
            TopologicalSorter({name: _list_source_agents(self.edges, name) for name in names}).prepare()
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise ValueError(f"The edges form a cycle: {cycle}. Make one a `previous` edge.") from None
        for agent in all_agents:
            for placeholder in set(PLACEHOLDER.findall(agent.template)).difference(self.inputs(agent)):
                if placeholder in names or placeholder.endswith(PREVIOUS):
                    raise ValueError(
                        f"The template of `{agent.name}` reads `{placeholder}`, but no edge brings it."
                    )

    @property
    def fields(self) -> set[str]:
        """The names of the task fields that the templates use."""
        agents = [*self.agents, *filter(None, [self.decision])]
        placeholders = (
            set(PLACEHOLDER.findall(agent.template)).difference(self.inputs(agent)) for agent in agents
        )
        return set[str]().union(*placeholders) - {"inputs"}

    def inputs(self, agent: Agent) -> list[str]:
        """Return the placeholder names of `agent`'s incoming edges, with the previous round's first."""
        if agent is self.decision:
            return [source.name for source in self.agents]
        previous_inputs = [name + PREVIOUS for name in _list_source_agents(self.previous, agent.name)]
        return previous_inputs + _list_source_agents(self.edges, agent.name)


def _list_source_agents(edges: Sequence[Edge], name: str) -> list[str]:
    return list(dict.fromkeys(source for source, target in edges if target == name))
