"""Aggregates a stream's chunks into the response that `Chat` would have returned."""

from collections import defaultdict
from collections.abc import Sequence

from kvferry.v1 import chat_pb2 as pb


def fold(chunks: Sequence[pb.StreamChatResponse]) -> pb.ChatResponse:
    if not chunks:
        return pb.ChatResponse()
    deltas = defaultdict(list)
    for chunk in chunks:
        for delta in chunk.deltas:
            deltas[delta.choice].append(delta)
    return pb.ChatResponse(
        id=chunks[0].id,
        model=chunks[0].model,
        choices=[_merge_choice_deltas(deltas[index]) for index in range(max(deltas, default=-1) + 1)],
        usage=chunks[-1].usage if chunks[-1].HasField("usage") else None,
    )


def _merge_choice_deltas(deltas: list[pb.Delta]) -> pb.Choice:
    choice = pb.Choice()
    calls = defaultdict(list)
    for delta in deltas:
        match delta.WhichOneof("kind"):
            case "tool_call":
                calls[delta.tool_call.index].append(delta.tool_call)
            case "tokens":
                choice.tokens.MergeFrom(delta.tokens)
            case "finish":
                choice.finish.CopyFrom(delta.finish)
    choice.message.role = pb.ROLE_ASSISTANT
    choice.message.content = "".join(delta.content for delta in deltas)
    choice.message.reasoning = "".join(delta.reasoning for delta in deltas)
    for fragments in calls.values():
        arguments = "".join(fragment.arguments_json for fragment in fragments)
        choice.message.tool_calls.add(id=fragments[0].id, name=fragments[0].name, arguments_json=arguments)
    return choice
