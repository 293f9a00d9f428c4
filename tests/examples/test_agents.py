import json
import runpy
import sys

import pytest

from tests.support.gateway import format_tool_call
from tests.support.grpc_api import ROOT, run_program

pytestmark = pytest.mark.asyncio(loop_scope="module")
repo_task = runpy.run_path(ROOT / "examples/repo_task.py")


async def test_both_agents_complete_the_task_with_the_same_prompts(api):
    prompts = []
    for script, address in (("agent_grpc.py", api.address), ("agent_openai.py", f"{api.url}/v1")):
        api.queue_replies(
            format_tool_call("search", text="max_cars") + format_tool_call("read_file", path="ferries.toml"),
            format_tool_call("test_verifier"),
            format_tool_call("apply_patch", path="ferries.toml", old="= 4\n", new="= 40\n"),
            format_tool_call("terminal", command="git diff") + format_tool_call("test_verifier"),
            "Puffin now takes 40 cars.",
        )
        process = await run_program(sys.executable, ROOT / "examples" / script, address)
        assert process.returncode == 0 and process.stdout.endswith("Accepted.\n"), (
            process.stdout + process.stderr
        )
        prompts.append(api.last_prompt)
        receipt = await api.client.receipt(api.last_request.request_id.rpartition("-")[0])
        assert receipt.phases[-2].figures["accepted"].value == 1
    assert prompts[0] == prompts[1]
    for result in ("ferries.toml:5: max_cars = 4", "Error: tern must carry", "+max_cars = 40", "Passed."):
        assert result in prompts[0]


async def test_verifier_rejects_a_false_claim_of_success(api):
    api.queue_replies(format_tool_call("terminal", command="ls"), "All done!")
    process = await run_program(sys.executable, ROOT / "examples/agent_grpc.py", api.address)
    assert process.returncode == 1 and process.stdout.endswith("Rejected.\n")


async def test_tools_access_only_repository_files(tmp_path):
    (outside := tmp_path / "outside.txt").write_text("secret")
    (directory := tmp_path / "scratch").mkdir()
    workspace = repo_task["Workspace"](directory)
    attempts = [
        ("read_file", {"path": "../outside.txt"}),
        ("read_file", {"path": str(outside)}),
        ("read_file", {"path": ["ferries.toml"]}),
        ("apply_patch", {"path": "../outside.txt", "old": "secret", "new": "lost"}),
        ("apply_patch", {"path": "ferries.toml", "old": "max_cars", "new": "twice"}),
        ("terminal", {"command": "cat ../outside.txt"}),
        ("terminal", {"command": "ls; touch made"}),
        ("terminal", {}),
        ("run_verifier", {}),
    ]
    for name, arguments in attempts:
        result, failed = workspace.call_tool(name, json.dumps(arguments))
        assert failed and "secret" not in result
    assert workspace.call_tool("search", '{"text": "cut o')[1]
    assert outside.read_text() == "secret"
    assert {path.name: path.read_text() for path in directory.iterdir()} == repo_task["FILES"]
