"""CPU time to turn a conversation into tokens when all of its text is in the token cache.

    python -m benchmarks.template_rendering TEMPLATE_FILE ...

Each workload has about 16k tokens, with SmolLM2's tokenizer. The result is the minimum over several batches.

system   one system prompt
tools    40 tools
history  128 user and assistant messages
agent    40 tool calls and results, with a developer message after every fifth
"""

import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from kvferry.chat.codec import ChatCodec
from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from tests.support.gateway import get_model_directory

BATCH_COUNT, BATCH_SIZE = 60, 3


def create_requests() -> dict[str, GenerationRequest]:
    rng = random.Random(0)

    def create_text(word_count: int) -> str:
        return " ".join(rng.choices(["port", "bow", "stern", "keel", "mast", "deck"], k=word_count))

    def create_tool(index: int) -> Tool:
        properties = {f"field_{i}": {"type": "string", "description": create_text(48)} for i in range(5)}
        parameters = {"type": "object", "properties": properties}
        return Tool(name=f"tool_{index}", description=create_text(48), parameters=parameters)

    question = Message(role="user", content=create_text(256))
    history = [Message(role=role, content=create_text(123)) for role in ["user", "assistant"] * 64]
    agent = [Message(role="system", content=create_text(256)), question]
    for index in range(40):
        call = ToolCall(f"call{index}", "tool_0", json.dumps({"field_0": create_text(20)}))
        agent.append(Message(role="assistant", reasoning=create_text(50), tool_calls=(call,)))
        agent.append(Message(role="tool", content=create_text(300), tool_call_id=call.id))
        agent += [Message(role="developer", content=create_text(20))] * (index % 5 == 4)
    return {
        "system": GenerationRequest(messages=(Message(role="system", content=create_text(16384)), question)),
        "tools": GenerationRequest(messages=(question,), tools=tuple(map(create_tool, range(40)))),
        "history": GenerationRequest(messages=(*history, question)),
        "agent": GenerationRequest(messages=tuple(agent), tools=(create_tool(0),)),
    }


async def measure_milliseconds(codec: ChatCodec, request: GenerationRequest) -> float:
    durations = []
    for _ in range(BATCH_COUNT):
        start = time.process_time()
        for _ in range(BATCH_SIZE):
            await codec.tokenize(request)
        durations.append(time.process_time() - start)
    return min(durations) / BATCH_SIZE * 1000


async def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as directory:
            shutil.copytree(get_model_directory().name, directory, dirs_exist_ok=True)
            shutil.copyfile(path, Path(directory, "chat_template.jinja"))
            codec = ChatCodec(directory)
        timings = [
            f"{name} {await measure_milliseconds(codec, r):.2f}" for name, r in create_requests().items()
        ]
        print(f"{path.stem}: {', '.join(timings)} ms")


if __name__ == "__main__":
    asyncio.run(main())
