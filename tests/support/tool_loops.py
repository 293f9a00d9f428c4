"""The same tool loop for each client SDK: force a call of `dock`, run it, and get a final answer.

Each takes a server's URL and model name, and returns (the tool's `berth` arguments, the final text).
"""

import json
from typing import Literal

QUESTION = "Dock the ferry at berth 3."
SCHEMA = {
    "type": "object",
    "properties": {"berth": {"type": "integer", "enum": [3, 8]}},
    "required": ["berth"],
    "additionalProperties": False,
}
DOCK = {"name": "dock", "description": "Dock at a berth.", "parameters": SCHEMA}
MAX_TOKENS = 48


def make_tool_result(berth):
    return f"Moored at berth {berth}."


def create_openai_client(url):
    import openai

    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


async def run_openai_chat(url, model, stream):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": DOCK | {"strict": True}}]

    async def run_turn(**options):
        options |= {"model": model, "messages": messages, "tools": tools, "temperature": 0}
        if not stream:
            return (await client.chat.completions.create(max_tokens=MAX_TOKENS, **options)).choices[0].message
        async with client.chat.completions.stream(max_tokens=MAX_TOKENS, **options) as events:
            async for _ in events:
                pass
            return events.current_completion_snapshot.choices[0].message

    async with create_openai_client(url) as client:
        message = await run_turn(tool_choice="required", parallel_tool_calls=False)
        (call,) = message.tool_calls
        berth = json.loads(call.function.arguments)["berth"]
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": make_tool_result(berth)}]
        return [berth], (await run_turn(tool_choice="none")).content


async def run_openai_responses(url, model, stream):
    async def run_turn(**options):
        options |= {"model": model, "tools": [{"type": "function", **DOCK}], "temperature": 0}
        if not stream:
            return await client.responses.create(max_output_tokens=MAX_TOKENS, **options)
        async with client.responses.stream(max_output_tokens=MAX_TOKENS, **options) as events:
            return [event async for event in events][-1].response

    async with create_openai_client(url) as client:
        first = await run_turn(input=QUESTION, tool_choice={"type": "function", "name": "dock"})
        call = first.output[-1]
        berth = json.loads(call.arguments)["berth"]
        output = {"type": "function_call_output", "call_id": call.call_id, "output": make_tool_result(berth)}
        last = await run_turn(input=[output], previous_response_id=first.id, tool_choice="none")
        return [berth], last.output_text


async def run_anthropic_messages(url, model, stream):
    import anthropic

    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "dock", "description": DOCK["description"], "input_schema": SCHEMA}]

    async def run_turn(**options):
        options |= {"model": model, "messages": messages, "tools": tools, "extra_body": {"temperature": 0}}
        if not stream:
            return await client.messages.create(max_tokens=MAX_TOKENS, **options)
        async with client.messages.stream(max_tokens=MAX_TOKENS, **options) as events:
            return await events.get_final_message()

    async with anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0) as client:
        first = await run_turn(tool_choice={"type": "tool", "name": "dock"})
        assert first.stop_reason == "tool_use"
        call = first.content[-1]
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": make_tool_result(call.input["berth"]),
        }
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        return [call.input["berth"]], (await run_turn(tool_choice={"type": "none"})).content[0].text


async def _run_agents_loop(model_class, url, model, stream):
    import agents

    berths = []

    @agents.function_tool(
        is_enabled=lambda *_: not berths
    )  # A small model could otherwise call it indefinitely.
    def dock(berth: Literal[3, 8]) -> str:
        """Dock at a berth."""
        berths.append(berth)
        return make_tool_result(berth)

    async with create_openai_client(url) as client:
        agent = agents.Agent(
            name="pilot",
            instructions="You steer a ferry. Answer in one short sentence.",
            tools=[dock],
            model=getattr(agents, model_class)(model, client),
            model_settings=agents.ModelSettings(tool_choice="dock", temperature=0, max_tokens=MAX_TOKENS),
        )
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return berths, (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in run.stream_events():
            pass
        return berths, run.final_output


async def run_agents_responses(url, model, stream):
    return await _run_agents_loop("OpenAIResponsesModel", url, model, stream)


async def run_agents_chat(url, model, stream):
    return await _run_agents_loop("OpenAIChatCompletionsModel", url, model, stream)


async def _run_langchain_loop(use_responses_api, url, model, stream):
    import openai
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    async with openai.DefaultAsyncHttpxClient() as http:
        options = {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0, "http_async_client": http}
        options |= {"streaming": stream, "use_responses_api": use_responses_api}
        chat = ChatOpenAI(model=model, temperature=0, max_tokens=MAX_TOKENS, **options)
        messages = [HumanMessage(QUESTION)]
        first = await chat.bind_tools([DOCK], tool_choice="dock").ainvoke(messages)
        (call,) = first.tool_calls
        messages += [first, ToolMessage(make_tool_result(call["args"]["berth"]), tool_call_id=call["id"])]
        last = await chat.bind_tools([DOCK], tool_choice="none").ainvoke(messages)
        return [call["args"]["berth"]], str(last.text)


async def run_langchain_chat(url, model, stream):
    return await _run_langchain_loop(False, url, model, stream)


async def run_langchain_responses(url, model, stream):
    return await _run_langchain_loop(True, url, model, stream)


TOOL_LOOPS = [
    *(run_openai_chat, run_openai_responses, run_anthropic_messages),
    *(run_agents_responses, run_agents_chat, run_langchain_chat, run_langchain_responses),
]
