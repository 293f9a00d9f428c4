"""Graphs of agents that read each other's answers. Model output is only passed on as text, never run."""

from kvferry.client.agents.evaluation import Score, Task, contains, equals, evaluate, read_tasks
from kvferry.client.agents.graph import Agent, Graph
from kvferry.client.agents.running import Call, Run, run
from kvferry.client.agents.topologies import chain, debate, full, layered, random_graph, star

__all__ = [
    "Agent",
    "Call",
    "Graph",
    "Run",
    "Score",
    "Task",
    "chain",
    "contains",
    "debate",
    "equals",
    "evaluate",
    "full",
    "layered",
    "random_graph",
    "read_tasks",
    "run",
    "star",
]
