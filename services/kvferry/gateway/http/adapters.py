"""vLLM-compatible endpoints that load and unload LoRA adapters."""

from typing import Annotated

from msgspec import Meta

from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.http.call import CallContext, JsonObject, Operation


class LoadAdapterRequest(RequestBody, kw_only=True):
    lora_name: Annotated[str, Meta(description="The name that requests pass as `model`.")]
    lora_path: Annotated[str, Meta(description="A PEFT adapter's directory, inside --lora-dir.")]
    load_inplace: Annotated[bool, Meta(description="Replace an adapter of that name.")] = False


class UnloadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str


async def load_adapter(call: CallContext, body: LoadAdapterRequest) -> JsonObject:
    """Validate a LoRA adapter on a worker and serve it as `lora_name`. Requires an admin key."""
    entry = await call.service.adapters.load_adapter(
        body.lora_name, body.lora_path, replace=body.load_inplace
    )
    return {"id": body.lora_name, "object": "model", "digest": entry.adapter.digest.hex()}


async def unload_adapter(call: CallContext, body: UnloadAdapterRequest) -> JsonObject:
    """Stop serving an adapter. In-flight requests still finish with it. Requires an admin key."""
    await call.service.adapters.unload_adapter(body.lora_name)
    return {"id": body.lora_name, "object": "model", "deleted": True}


OPERATIONS = [
    Operation("POST", "/v1/load_lora_adapter", load_adapter, LoadAdapterRequest, access="admin"),
    Operation("POST", "/v1/unload_lora_adapter", unload_adapter, UnloadAdapterRequest, access="admin"),
]
