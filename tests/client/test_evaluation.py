import pytest

from kvferry.client.agents import Agent, chain, evaluate


async def test_missing_task_field_fails_before_any_call(tmp_path):
    (tmp_path / "tasks").write_text('{"question": "a", "answer": 1}\n{"question": null, "answer": 2}\n')
    graph = chain([Agent("first"), Agent("second", template="{{question}}{{first}}")])
    with pytest.raises(ValueError, match="Task 2 has no text for `question`"):
        await evaluate(None, graph, tmp_path / "tasks")
