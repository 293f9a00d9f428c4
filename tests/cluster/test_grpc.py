"""Tool loops over gRPC, with the real model behind real workers."""

import json

import jsonschema

from kvferry.client import Client, FinishReason, OutputFormat, Sampling, tool, tool_result, user
from tests.support.gateway import make_function_spec
from tests.support.grpc_api import run_grpcurl, skip_without_program

DOCK = make_function_spec("dock", berth={"type": "integer", "minimum": 1, "maximum": 20})
TASK = "Dock the ferry at berth 17."


def test_a_tool_loop_by_the_client(cluster):
    options = {"tools": [tool(**DOCK)], "parallel_tool_calls": False, "sampling": Sampling(temperature=0)}
    messages, responses = [user(TASK)], []
    with Client(cluster.grpc_address) as client:
        for result in ("That berth is taken. Try another.", "Docked."):
            responses.append(
                client.chat(messages, tool_choice="TOOL_CHOICE_REQUIRED", max_tokens=64, **options)
            )
            choice = responses[-1].choices[0]
            (call,) = choice.message.tool_calls
            assert (call.name, choice.finish.reason) == ("dock", FinishReason.FINISH_REASON_TOOL_CALLS)
            jsonschema.validate(json.loads(call.arguments_json), DOCK["parameters"])
            messages += [choice.message, tool_result(call, result)]
        answer = {"tool_choice": "TOOL_CHOICE_NONE", "output_format": OutputFormat(regex="Docked|Adrift")}
        with client.stream(messages, max_tokens=16, **answer, **options) as stream:
            assert "".join(delta.content for delta in stream) in ("Docked", "Adrift")
        receipt = client.receipt(responses[1].id)
    assert responses[1].usage.cached_tokens > responses[0].usage.prompt_tokens // 2
    assert receipt.transfers and all(move.status == "ok" and move.bytes for move in receipt.transfers)


@skip_without_program("grpcurl")
async def test_a_tool_loop_by_grpcurl(cluster):
    chat = {
        "messages": [{"role": "ROLE_USER", "content": TASK}],
        "tools": [{"name": "dock", "parameters_json": json.dumps(DOCK["parameters"])}],
        "sampling": {"temperature": 0},
    }
    forced = chat | {"tool_name": "dock", "max_tokens": 64}
    (response,) = await run_grpcurl(cluster.grpc_address, "kvferry.v1.ChatService/Chat", forced)
    reply = response["choices"][0]["message"]
    (call,) = reply["tool_calls"]
    jsonschema.validate(json.loads(call["arguments_json"]), DOCK["parameters"])

    chat["messages"] += [reply, {"role": "ROLE_TOOL", "tool_call_id": call["id"], "content": "Docked."}]
    free = chat | {"tool_choice": "TOOL_CHOICE_NONE", "max_tokens": 8}
    chunks = await run_grpcurl(cluster.grpc_address, "kvferry.v1.ChatService/StreamChat", {"chat": free})
    assert "".join(delta.get("content", "") for chunk in chunks for delta in chunk["deltas"]).strip()
    assert chunks[-1]["usage"]["cached_tokens"] > 0


def test_leaving_a_stream_frees_its_blocks(cluster):
    with Client(cluster.grpc_address) as client:
        with client.stream("Tell a long sea story.", max_tokens=4000, ignore_eos=True) as stream:
            next(iter(stream))
        cluster.wait_until_idle()
        assert 0 < client.receipt(stream.response().id).output_tokens < 4000
