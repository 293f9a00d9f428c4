"""Tests agent graphs over real gRPC."""

import asyncio

import pytest

from kvferry.client import CallError, Sampling, SegmentReuse
from kvferry.client.agents import (
    Agent,
    Graph,
    chain,
    contains,
    debate,
    equals,
    evaluate,
    full,
    layered,
    random_graph,
    read_tasks,
    run,
    star,
)
from tests.support.gateway import get_tokenizer
from tests.support.node_gateway import run_node_gateway
from tests.support.waiting import wait_until

A, B, C = AGENTS = [Agent(name, f"You are {name}.") for name in "abc"]
in_module_loop = pytest.mark.asyncio(loop_scope="module")


def get_prompts(api):
    return [
        get_tokenizer().decode(memoryview(each.tokens).cast("i").tolist()) for each in api.worker.requests
    ]


def test_topologies():
    def edges(graph):
        return ["".join(edge) for edge in graph.edges], len(graph.previous)

    assert edges(full(AGENTS)) == (["ab", "ac", "bc"], 9)
    assert edges(chain(AGENTS)) == (["ab", "bc"], 1) and chain(AGENTS).previous == [("c", "a")]
    assert edges(star(AGENTS)) == (["ab", "ac"], 9)
    assert edges(debate(AGENTS)) == ([], 9)
    assert edges(layered([[A, B], [C]])) == (["ac", "bc"], 9)
    assert random_graph(AGENTS, 1) == random_graph(AGENTS, 1) != random_graph(AGENTS, 2)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Graph(AGENTS, [("a", "b"), ("b", "c"), ("c", "a")]), "cycle: a -> b -> c -> a"),
        (lambda: Graph(AGENTS, [("a", "a")]), "cycle"),
        (lambda: Graph(AGENTS, previous=[("a", "z")]), "`z`"),
        (lambda: Graph(AGENTS, decision=A), "same name"),
        (lambda: Graph([A, Agent("b", template="{{a}}")]), "no edge"),
        (lambda: Graph([]), "at least one"),
        (lambda: Agent("question"), "name"),
    ],
)
def test_bad_graphs_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@in_module_loop
async def test_answers_follow_the_edges_from_round_to_round(api):
    api.queue_replies("one", "two {{question}}", "three", "four", "five")
    judge = Agent("judge", "Read {{question}}.", "{{b}} {{question}} {{question}} {{hint}}")
    result = await run(
        api.client, chain([A, B], rounds=2, decision=judge), {"question": "Why?", "hint": "{{a}}"}
    )
    assert result.answer == "five" and [call.round for call in result.calls] == [0, 0, 1, 1, 2]
    expected = [
        "Why?\n",
        "Why?\n\na says:\none\n",
        "Why?\n\nb said before:\ntwo {{question}}\n",
        "a says:\nthree\n",
    ]
    expected.append("Read {{question}}.\nuser\nfour Why? Why? {{a}}\n")
    assert all(
        prompt.endswith(end + "assistant\n") for prompt, end in zip(get_prompts(api), expected, strict=True)
    )


@in_module_loop
async def test_independent_agents_run_at_once_and_a_failure_stops_the_rest(api):
    api.worker.step_gate.clear()
    api.queue_replies(RuntimeError("no wind"), "a long answer " * 500, "a long answer " * 500)
    running = asyncio.create_task(run(api.client, debate(AGENTS, rounds=2), "Why?"))
    await wait_until(lambda: len(api.worker.requests) == 3 or running.done())
    api.worker.step_s = 0.01
    api.worker.step_gate.set()
    with pytest.raises(CallError, match="no wind"):
        await running
    await wait_until(lambda: len(api.worker.aborted_ids) == len(api.worker.requests) - 1)


def test_task_files_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes(
        '\ufeff{"question": "a\u2028b", "answer": 1.50}\r\n\r\n{"question": "c", "answer": "d"}'.encode()
    )
    assert [(t.fields, t.answer) for t in read_tasks(path)] == [
        ({"question": "a\u2028b"}, "1.50"),
        ({"question": "c"}, "d"),
    ]
    path.write_text('\n{"question": "a"}')
    with pytest.raises(ValueError, match="line 2"):
        read_tasks(path)


def test_scoring_matches_whole_words_and_numbers():
    assert contains("It is Paris.", "paris") and equals(" 12.", "12")
    assert not any(contains(reply, "12") for reply in ("112", "-12", "12.5")) and not equals("12 or 13", "12")


async def test_evaluation_compares_reuse_with_dense_prefill(directory, tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(f'{{"question": "{n} is how many boats?", "answer": "{n}"}}\n' for n in range(5)))
    modes = {"dense": None, "reuse": SegmentReuse(max_distance=2, max_entropy=1)}
    sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(range(70, 90), 100))
    async with run_node_gateway(directory) as api:
        scores = await evaluate(
            api.grpc,
            chain([A, B]),
            path,
            modes=modes,
            is_correct=lambda _, n: n < "2",
            max_tokens=3,
            sampling=sampling,
        )
    dense, reuse = scores["dense"], scores["reuse"]
    assert (dense.accuracy, dense.reuse_rate, reuse.reuse_rate) == (
        0.4,
        0,
        0.6,
    )  # The first two tasks create the anchors.
    assert reuse.computed_share < dense.computed_share and reuse.first_token_s > 0
