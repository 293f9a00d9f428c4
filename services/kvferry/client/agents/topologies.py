"""Builders for common graph topologies."""

from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise, product
from random import Random
from typing import TypedDict, Unpack

from kvferry.client.agents.graph import Agent, Edge, Graph


class Ending(TypedDict, total=False):
    decision: Agent | None
    rounds: int


def full(agents: Sequence[Agent], **ending: Unpack[Ending]) -> Graph:
    """Each agent reads all preceding agents, and every agent's answer from the previous round."""
    return Graph(agents, _to_edges(combinations(agents, 2)), _connect_all(agents), **ending)


def chain(agents: Sequence[Agent], **ending: Unpack[Ending]) -> Graph:
    """Each agent reads its predecessor. The first reads the last agent's answer from the previous round."""
    return Graph(agents, _to_edges(pairwise(agents)), _to_edges(product(agents[-1:], agents[:1])), **ending)


def star(agents: Sequence[Agent], **ending: Unpack[Ending]) -> Graph:
    """All other agents read the first. Each also reads every agent's answer from the previous round."""
    return layered([agents[:1], agents[1:]], **ending)


def debate(agents: Sequence[Agent], **ending: Unpack[Ending]) -> Graph:
    """All agents run concurrently, and read every agent's answer from the previous round."""
    return layered([agents], **ending)


def layered(layers: Sequence[Sequence[Agent]], **ending: Unpack[Ending]) -> Graph:
    """Each agent reads the preceding layer, and every agent's answer from the previous round."""
    agents = [agent for layer in layers for agent in layer]
    edges = _to_edges(edge for sources, targets in pairwise(layers) for edge in product(sources, targets))
    return Graph(agents, edges, _connect_all(agents), **ending)


def random_graph(agents: Sequence[Agent], seed: int, density: float = 0.5, **ending: Unpack[Ending]) -> Graph:
    """Keep each edge of `full` with probability `density`."""
    rng, full_graph = Random(seed), full(agents)
    edges, previous = (
        [edge for edge in candidates if rng.random() < density]
        for candidates in (full_graph.edges, full_graph.previous)
    )
    return Graph(agents, edges, previous, **ending)


def _connect_all(agents: Sequence[Agent]) -> list[Edge]:
    return _to_edges(product(agents, agents))


def _to_edges(pairs: Iterable[tuple[Agent, Agent]]) -> list[Edge]:
    return [(source.name, target.name) for source, target in pairs]
