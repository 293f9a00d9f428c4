"""An agent over the OpenAI SDK: python examples/agent_openai.py [BASE_URL]"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from openai import OpenAI
from repo_task import MAX_TURNS, SYSTEM, TASK, TOOLS, Workspace


def run_agent(client: OpenAI, workspace: Workspace) -> None:
    model = client.models.list().data[0].id
    tools = [{"type": "function", "function": spec} for spec in TOOLS]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for turn in range(MAX_TURNS):
        response = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=tools,
            tool_choice="auto" if turn else "required",
            temperature=0,
            max_completion_tokens=256,
        )
        reply = response.choices[0].message
        messages.append(reply)
        if not reply.tool_calls:
            print(repr(reply.content))
            return
        for call in reply.tool_calls:
            result, _ = workspace.call_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    base_url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1"
    with (
        OpenAI(base_url=base_url, api_key=os.getenv("KVFERRY_API_KEY") or "none") as client,
        TemporaryDirectory() as directory,
    ):
        workspace, task_id = Workspace(Path(directory)), f"puffin-{uuid4()}"
        run_agent(client.with_options(default_headers={"X-Task-Id": task_id}), workspace)
        status = workspace.run_verifier()
        outcome = {"task_id": task_id, "accepted": status == 0, "verifier": "test_verifier"}
        client.post("/outcomes", cast_to=object, body=outcome)
        sys.exit(status)
