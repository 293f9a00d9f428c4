"""An agent over gRPC: python examples/agent_grpc.py [HOST:PORT]"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from repo_task import MAX_TURNS, SYSTEM, TASK, TOOLS, Workspace

from kvferry.client import Client, Sampling, system, tool, tool_result, user


def run_agent(client: Client, workspace: Workspace) -> None:
    tools = [tool(**spec) for spec in TOOLS]
    messages = [system(SYSTEM), user(TASK)]
    for turn in range(MAX_TURNS):
        response = client.chat(
            messages,
            tools=tools,
            tool_choice="TOOL_CHOICE_AUTO" if turn else "TOOL_CHOICE_REQUIRED",
            sampling=Sampling(temperature=0),
            max_tokens=256,
        )
        reply = response.choices[0].message
        messages.append(reply)
        if not reply.tool_calls:
            print(repr(reply.content))
            return
        for call in reply.tool_calls:
            result, failed = workspace.call_tool(call.name, call.arguments_json)
            messages.append(tool_result(call, result, is_error=failed))


if __name__ == "__main__":
    address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:8001"
    with Client(address, api_key=os.getenv("KVFERRY_API_KEY")) as client, TemporaryDirectory() as directory:
        workspace, task_id = Workspace(Path(directory)), f"puffin-{uuid4()}"
        run_agent(client.for_task(task_id), workspace)
        status = workspace.run_verifier()
        client.report_outcome(task_id, accepted=status == 0, verifier="test_verifier")
        sys.exit(status)
