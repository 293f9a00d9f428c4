"""The blocking client. It is thread-safe."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Self, Unpack

import grpc

from kvferry.client.errors import call_errors
from kvferry.client.fold import fold
from kvferry.client.readouts import EmbedOptions, Inputs, ScoreOptions, to_inputs
from kvferry.client.requests import ChatOptions, chat_request
from kvferry.client.stubs import DEFAULT_ADDRESS, Stubs
from kvferry.v1.adapters_pb2 import LoadAdapterRequest, UnloadAdapterRequest
from kvferry.v1.chat_pb2 import ChatResponse, Delta, Message, StreamChatRequest, StreamChatResponse
from kvferry.v1.models_pb2 import ListModelsRequest, Model
from kvferry.v1.readouts_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from kvferry.v1.receipts_pb2 import GetReceiptRequest, GetReceiptResponse, Receipt, ReportOutcomeRequest


class Stream:
    """Iterates over a response's deltas. Exiting the `with` block aborts the generation."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._chunks: list[StreamChatResponse] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()

    def __iter__(self) -> Iterator[Delta]:
        with call_errors():
            for chunk in self._call:
                self._chunks.append(chunk)
                yield from chunk.deltas

    def response(self) -> ChatResponse:
        """Return the response that is aggregated from all chunks received so far."""
        return fold(self._chunks)


class Client:
    """Each `timeout` is the deadline of a whole call, in seconds. A failed call raises `CallError`."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._stubs = Stubs(grpc, address, api_key, credentials)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stubs.channel.close()

    def chat(
        self,
        messages: str | Iterable[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> ChatResponse:
        response: ChatResponse = self._call(self._stubs.chat.Chat, chat_request(messages, options), timeout)
        return response

    def stream(
        self,
        messages: str | Iterable[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        request = StreamChatRequest(chat=chat_request(messages, options))
        return Stream(self._call(self._stubs.chat.StreamChat, request, timeout))

    def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> EmbedResponse:
        request = EmbedRequest(inputs=to_inputs(inputs), **options)
        response: EmbedResponse = self._call(self._stubs.readouts.Embed, request, timeout)
        return response

    def score(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> ScoreResponse:
        request = ScoreRequest(inputs=to_inputs(inputs), **options)
        response: ScoreResponse = self._call(self._stubs.readouts.Score, request, timeout)
        return response

    def load_adapter(
        self, name: str, path: str, *, replace: bool = False, timeout: float | None = None
    ) -> None:
        request = LoadAdapterRequest(name=name, path=path, replace=replace)
        self._call(self._stubs.adapters.LoadAdapter, request, timeout)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._call(self._stubs.adapters.UnloadAdapter, UnloadAdapterRequest(name=name), timeout)

    def models(self, *, timeout: float | None = None) -> list[Model]:
        return list(self._call(self._stubs.models.ListModels, ListModelsRequest(), timeout).models)

    def receipt(self, response_id: str, *, wait: bool = False, timeout: float | None = None) -> Receipt:
        request = GetReceiptRequest(id=response_id, wait=wait)
        response: GetReceiptResponse = self._call(self._stubs.receipts.GetReceipt, request, timeout)
        return response.receipt

    def for_task(self, task_id: str) -> Self:
        """Return a client that shares this connection and attributes its requests to `task_id`."""
        tagged = copy(self)
        tagged._stubs = self._stubs.for_task(task_id)
        return tagged

    def report_outcome(
        self, task_id: str, *, accepted: bool, verifier: str, timeout: float | None = None
    ) -> None:
        request = ReportOutcomeRequest(task_id=task_id, accepted=accepted, verifier=verifier)
        self._call(self._stubs.receipts.ReportOutcome, request, timeout)

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with call_errors():
            return method(request, timeout=timeout, metadata=self._stubs.metadata)
