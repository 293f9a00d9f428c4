"""Tests the real client SDKs against scripted model output."""

import anthropic
import openai
import pytest

from tests.support.gateway import MODEL_NAME, format_tool_call
from tests.support.tool_loops import QUESTION, TOOL_LOOPS, create_openai_client, make_tool_result

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", TOOL_LOOPS)
async def test_tool_loop_completes(api, loop, stream):
    api.worker.step_s = 1e-4
    api.queue_replies("<think>Three is free.</think>" + format_tool_call("dock", berth=3), "Moored at 港 3.")
    assert await loop(api.url, MODEL_NAME, stream) == ([3], "Moored at 港 3.")
    assert len(api.worker.requests) == 2
    positions = [
        api.last_prompt.index(text)
        for text in (QUESTION, format_tool_call("dock", berth=3), make_tool_result(3))
    ]
    assert positions == sorted(positions)


async def test_agent_session_is_stored_in_a_conversation(api):
    import agents

    async with create_openai_client(api.url) as client:
        agent = agents.Agent(name="pilot", model=agents.OpenAIResponsesModel(MODEL_NAME, client))
        options = {
            "session": agents.OpenAIConversationsSession(openai_client=client),
            "run_config": agents.RunConfig(tracing_disabled=True),
        }
        api.queue_replies("<think>Hm.</think>A herring.")
        await agents.Runner.run(agent, "Name a fish", **options)
        await agents.Runner.run(agent, "Another", **options)
    assert [api.last_prompt.count(text) for text in ("Name a fish", "A herring.", "Another")] == [1, 1, 1]


async def test_errors_map_to_sdk_exceptions(api):
    messages = [{"role": "user", "content": "a " * 5000}]
    async with create_openai_client(api.url) as client:
        assert [model.id async for model in client.models.list()] == [MODEL_NAME]
        with pytest.raises(openai.BadRequestError) as exc_info:
            await client.chat.completions.create(model=MODEL_NAME, messages=messages, stream=True)
        assert exc_info.value.code == "context_length_exceeded"
        with pytest.raises(openai.NotFoundError):
            await client.responses.create(model="barge", input="Ahoy")
    async with anthropic.AsyncAnthropic(base_url=api.url, api_key="unused", max_retries=0) as client:
        assert [model.id async for model in client.models.list()] == [MODEL_NAME]
        assert (await client.messages.count_tokens(model=MODEL_NAME, messages=messages)).input_tokens > 5000
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await client.messages.create(model=MODEL_NAME, messages=messages, max_tokens=5)


@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_detects_context_overflow(api, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    async with openai.DefaultAsyncHttpxClient() as http:
        options = {"base_url": f"{api.url}/v1", "api_key": "unused", "http_async_client": http}
        with pytest.raises(ContextOverflowError):
            await ChatOpenAI(model=MODEL_NAME, use_responses_api=use_responses_api, **options).ainvoke(
                "a " * 5000
            )


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropic_tool_runner_error_reaches_the_prompt(api, stream):
    @anthropic.beta_async_tool
    async def dock(berth: int) -> str:
        """Dock at a berth."""
        raise anthropic.lib.tools.ToolError(f"Berth {berth} is taken.")

    api.queue_replies(format_tool_call("dock", berth=3), "It is taken.")
    options = {"model": MODEL_NAME, "max_tokens": 99, "messages": [{"role": "user", "content": QUESTION}]}
    async with anthropic.AsyncAnthropic(base_url=api.url, api_key="unused", max_retries=0) as client:
        final_message = await client.beta.messages.tool_runner(
            tools=[dock], stream=stream, **options
        ).until_done()
    assert final_message.content[0].text == "It is taken."
    assert QUESTION in api.last_prompt and "\nError: Berth 3 is taken." in api.last_prompt


async def test_prewarm_caches_the_prompt_and_generates_nothing(api):
    options = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Tides " * 50}]}
    async with anthropic.AsyncAnthropic(base_url=api.url, api_key="unused", max_retries=0) as client:
        prewarmed = await client.messages.create(max_tokens=0, **options)
        assert (prewarmed.content, prewarmed.stop_reason, prewarmed.usage.output_tokens) == (
            [],
            "max_tokens",
            0,
        )
        assert (await client.messages.create(max_tokens=5, **options)).usage.cache_read_input_tokens > 50
    async with create_openai_client(api.url) as client:
        prewarmed = await client.responses.create(
            model=MODEL_NAME, input="Ahoy", prompt_cache_options={"prewarm": True}
        )
    assert (prewarmed.output, prewarmed.usage.output_tokens) == ([], 0)
