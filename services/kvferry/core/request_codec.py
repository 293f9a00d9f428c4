"""Sends the state that the choices of a request share once per connection.

A router sends those choices consecutively. A `GenerateRequest` therefore omits each large field that equals
that of the previous one on its connection, and names it in `shared_fields`. The receiver reuses the object.
"""

from msgspec.structs import replace

from kvferry.core.messages import GenerateRequest, SharedField
from kvferry.core.token_values import TokenValues


class RequestEncoder:
    """Encodes the requests of one connection. Every message that it returns must be sent, in order."""

    def __init__(self) -> None:
        self._previous: GenerateRequest | None = None

    def encode(self, message: GenerateRequest) -> GenerateRequest:
        previous, self._previous = self._previous, message
        params = message.params
        shared_fields: list[SharedField] = []
        if previous and (previous.root, previous.tokens) == (message.root, message.tokens):
            shared_fields.append("prompt")
            message = replace(message, tokens=b"", hashes=b"")
        if previous and params.constraint and previous.params.constraint == params.constraint:
            shared_fields.append("constraint")
            params = replace(params, constraint=None)
        if logit_bias := params.logit_bias:
            params = replace(params, logit_bias={})
            if previous and previous.params.logit_bias is logit_bias:
                shared_fields.append("logit_bias")
            else:
                message = replace(message, packed_logit_bias=TokenValues.from_mapping(logit_bias).to_bytes())
        return replace(message, params=params, shared_fields=tuple(shared_fields))


class RequestDecoder:
    """Decodes the requests of one connection."""

    def __init__(self) -> None:
        self._previous: GenerateRequest | None = None

    def decode(self, message: GenerateRequest) -> GenerateRequest:
        previous, params = self._previous, message.params
        for name in message.shared_fields:
            assert previous is not None
            if name == "prompt":
                message = replace(message, tokens=previous.tokens, hashes=previous.hashes)
            else:
                params = replace(params, **{name: getattr(previous.params, name)})
        if message.packed_logit_bias:
            params = replace(params, logit_bias=TokenValues.from_bytes(message.packed_logit_bias))
        self._previous = replace(message, params=params, packed_logit_bias=b"", shared_fields=())
        return self._previous
