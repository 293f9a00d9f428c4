"""The RPCs of `kvferry.v1`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
import msgspec
from google.protobuf.message import Message

from kvferry.chat.request import GenerationRequest
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.aggregation import aggregate_events
from kvferry.gateway.auth.access import AccessControl, make_admin_required_error, parse_bearer_token
from kvferry.gateway.caller import set_call_context
from kvferry.gateway.errors import to_request_error
from kvferry.gateway.grpc import pooling
from kvferry.gateway.grpc.requests import to_request
from kvferry.gateway.grpc.responses import to_choice, to_chunk, to_usage
from kvferry.gateway.grpc.status import Context, abort_call
from kvferry.gateway.grpc.transport import open_writer, read_message
from kvferry.gateway.service import ChatService, Generation
from kvferry.v1 import (
    adapters_pb2,
    adapters_pb2_grpc,
    chat_pb2,
    models_pb2,
    models_pb2_grpc,
    readouts_pb2,
    receipts_pb2,
    receipts_pb2_grpc,
)

_ChatCall = chat_pb2.ChatRequest | chat_pb2.StreamChatRequest


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _convert_request(tenant: str, call: _ChatCall) -> GenerationRequest:
    return to_request(call if isinstance(call, chat_pb2.ChatRequest) else call.chat, tenant)


class GatewayServicer(
    adapters_pb2_grpc.AdapterServiceServicer,
    models_pb2_grpc.ModelServiceServicer,
    receipts_pb2_grpc.ReceiptServiceServicer,
):
    def __init__(self, service: ChatService, access: AccessControl) -> None:
        self._service = service
        self._access = access

    def create_chat_handler(self) -> grpc.GenericRpcHandler:
        """Use client-streaming handlers, which are wire-compatible and allow admission before the read."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Chat": grpc.stream_unary_rpc_method_handler(self._handle_chat, None, _serialize),
            "StreamChat": grpc.stream_stream_rpc_method_handler(self._handle_stream_chat, None, _serialize),
        }
        name = chat_pb2.DESCRIPTOR.services_by_name["ChatService"].full_name
        return grpc.method_handlers_generic_handler(name, methods)

    def create_pooling_handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._run_admitted, handler), None, _serialize)
            for name, handler in (("Embed", pooling.handle_embed), ("Score", pooling.handle_score))
        }
        name = readouts_pb2.DESCRIPTOR.services_by_name["ReadoutService"].full_name
        return grpc.method_handlers_generic_handler(name, methods)

    async def _run_admitted(
        self,
        handler: Callable[[ChatService, Context, AdmissionPermit], Awaitable[Message]],
        _: object,
        context: Context,
    ) -> Message:
        async with self._authenticate_call(context) as tenant:
            with self._service.admission.admit(tenant) as permit:
                return await handler(self._service, context, permit)

    async def _handle_chat(self, _: object, context: Context) -> chat_pb2.ChatResponse:
        async with self._start_generation(context, chat_pb2.ChatRequest) as generation:
            reply = await aggregate_events(generation)
            return chat_pb2.ChatResponse(
                id=generation.id,
                model=generation.model,
                choices=map(to_choice, reply.choices),
                usage=to_usage(reply.usage),
            )

    async def _handle_stream_chat(self, _: object, context: Context) -> None:
        async with (
            self._start_generation(context, chat_pb2.StreamChatRequest) as generation,
            open_writer(context) as write,
        ):
            is_first_chunk = True
            async for batch in generation:
                chunk = to_chunk(batch)
                if is_first_chunk:
                    chunk.id, chunk.model, is_first_chunk = generation.id, generation.model, False
                await write(chunk)

    async def ListModels(
        self, request: models_pb2.ListModelsRequest, context: Context
    ) -> models_pb2.ListModelsResponse:
        async with self._authenticate_call(context):
            base, model = (
                self._service.model_name,
                partial(models_pb2.Model, max_model_len=self._service.max_model_len),
            )
            adapters = [model(id=name, parent=base) for name in await self._service.adapters.list_adapters()]
            return models_pb2.ListModelsResponse(models=[model(id=base), *adapters])

    async def LoadAdapter(
        self, request: adapters_pb2.LoadAdapterRequest, context: Context
    ) -> adapters_pb2.LoadAdapterResponse:
        async with self._authenticate_call(context, admin=True):
            entry = await self._service.adapters.load_adapter(
                request.name, request.path, replace=request.replace
            )
            return adapters_pb2.LoadAdapterResponse(digest=entry.adapter.digest.hex())

    async def UnloadAdapter(
        self, request: adapters_pb2.UnloadAdapterRequest, context: Context
    ) -> adapters_pb2.UnloadAdapterResponse:
        async with self._authenticate_call(context, admin=True):
            await self._service.adapters.unload_adapter(request.name)
            return adapters_pb2.UnloadAdapterResponse()

    async def GetReceipt(
        self, request: receipts_pb2.GetReceiptRequest, context: Context
    ) -> receipts_pb2.GetReceiptResponse:
        async with self._authenticate_call(context) as tenant:
            receipt = await self._service.observer.get_receipt(request.id, tenant, request.wait)
            return receipts_pb2.GetReceiptResponse(receipt=msgspec.to_builtins(receipt))

    async def ReportOutcome(
        self, request: receipts_pb2.ReportOutcomeRequest, context: Context
    ) -> receipts_pb2.ReportOutcomeResponse:
        async with self._authenticate_call(context) as tenant:
            with self._service.admission.admit(tenant):
                accepted = request.accepted if request.HasField("accepted") else None
                await self._service.observer.record_task_outcome(
                    tenant, request.task_id, accepted, request.verifier
                )
            return receipts_pb2.ReportOutcomeResponse()

    @asynccontextmanager
    async def _start_generation(
        self, context: Context, request_type: type[_ChatCall]
    ) -> AsyncIterator[Generation]:
        service = self._service
        async with self._authenticate_call(context) as tenant:
            with service.admission.admit(tenant) as permit:
                request = await read_message(context, request_type, permit, partial(_convert_request, tenant))
                with await service.start_generation(
                    request, permit=permit, api="grpc", id_prefix="chat-"
                ) as generation:
                    yield generation

    @asynccontextmanager
    async def _authenticate_call(self, context: Context, admin: bool = False) -> AsyncIterator[str]:
        """Yield the caller's tenant, and convert an exception to the call's gRPC status."""
        try:
            metadata = dict(context.invocation_metadata() or ())
            set_call_context(metadata)
            if "origin" in metadata:  # Over TLS, a browser can reach this port with HTTP/2.
                self._access.check_host_and_origin("", str(metadata["origin"]))
            tenant = self._access.authenticate(parse_bearer_token(str(metadata.get("authorization", ""))))
            if admin and not tenant.admin:
                raise make_admin_required_error()
            yield tenant.name
        except Exception as error:
            if not (context.done() or context.cancelled()):  # Otherwise the client has disconnected.
                with suppress(grpc.aio.InternalError):  # It disconnected before the status was sent.
                    await abort_call(context, to_request_error(error))
                raise asyncio.CancelledError from None
