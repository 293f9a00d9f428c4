"""The shared segments of a `kvferry.v1.ChatRequest`."""

from typing import Any

from kvferry.chat.segments import Segment, check_segment_count
from kvferry.core.segments import Reuse
from kvferry.gateway.limits import convert_json
from kvferry.v1 import chat_pb2 as pb


def to_segments(chat: pb.ChatRequest) -> dict[str, Segment]:
    check_segment_count(len(chat.segments))
    return {name: Segment(**_get_present_fields(segment)) for name, segment in chat.segments.items()}


def to_segment_reuse(chat: pb.ChatRequest) -> Reuse | None:
    if not chat.HasField("segment_reuse"):
        return None
    return convert_json(_get_present_fields(chat.segment_reuse), Reuse, "segment_reuse")


def _get_present_fields(message: pb.Segment | pb.SegmentReuse) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
