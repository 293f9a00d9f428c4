"""Prompt tokenization with a cache, so that only the new text of a conversation is tokenized."""

import asyncio
import sys
from array import array
from collections.abc import Iterable

from kvferry.chat.cache import CoalescingCache
from kvferry.chat.tokenizer import MAX_UNBROKEN_CHARS, ChatTokenizer, TextChunk, TokenizerInput
from kvferry.core.errors import RequestError

CacheScope = tuple[str, str]  # Tenant and cache salt. Scopes share no cache entries.
_CacheKey = tuple[CacheScope, TextChunk]

CACHE_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 300  # Python object overhead per entry.
_MAX_INLINE_CHARS = 4096  # Shorter text is faster to tokenize inline than in a thread.
_BATCH_CHARS = 1 << 19  # The context length is checked after each batch, to reject a huge prompt early.
_CONTROL_TOKEN_CHARS = 16  # The size of a control token in a batch.
_MAX_CHARS_PER_TOKEN = 256


def make_context_overflow_error(size: str, limit: int) -> RequestError:
    """Return the context-length error. Agents match its phrases to trigger history compaction."""
    return RequestError(
        f"prompt is too long: This model's maximum context length is {limit} tokens. However, your prompt "
        f"has {size} tokens, and the reply needs one more. Please reduce the length of the messages.",
        code="context_length_exceeded",
        param="messages",
    )


class PromptEncoder:
    """Cache by rendered text, which is also correct for templates that rewrite earlier turns."""

    def __init__(self, tokenizer: ChatTokenizer, cache_bytes: int = CACHE_BYTES) -> None:
        self._tokenizer = tokenizer
        self._cache: CoalescingCache[_CacheKey, bytes] = CoalescingCache(
            cache_bytes,
            lambda key, ids: sys.getsizeof(key[1].text) + len(key[0][1]) + len(ids) + _ENTRY_OVERHEAD_BYTES,
        )

    async def encode(
        self, pieces: Iterable[TokenizerInput], scope: CacheScope, limit: int | None = None
    ) -> "array[int]":
        """Return the token ids of `pieces`. May raise `RequestError` early if they exceed `limit`."""
        tokens = array("i")
        batch: list[TokenizerInput] = []
        batch_chars = 0
        for piece in pieces:
            if batch_chars > _BATCH_CHARS:
                await self._append_pieces(tokens, batch, scope)
                batch, batch_chars = [], 0
                # Yield explicitly: cache hits and control tokens never await a thread.
                await asyncio.sleep(0)
            size = _CONTROL_TOKEN_CHARS if isinstance(piece, int) else len(piece.text)
            if limit is not None and (min_tokens := len(tokens) + size // _MAX_CHARS_PER_TOKEN) > limit:
                raise make_context_overflow_error(f"at least {min_tokens}", limit)
            if size > MAX_UNBROKEN_CHARS:
                message = f"the prompt has more than {MAX_UNBROKEN_CHARS} characters that cannot be split"
                raise RequestError(message, code="context_length_exceeded", param="messages")
            batch.append(piece)
            batch_chars += size
        await self._append_pieces(tokens, batch, scope)
        return tokens

    async def _append_pieces(
        self, tokens: "array[int]", pieces: list[TokenizerInput], scope: CacheScope
    ) -> None:
        ids = await self._cache.get_many(
            [(scope, piece) for piece in pieces if not isinstance(piece, int)],
            lambda keys: self._tokenizer.encode([chunk for _, chunk in keys]),
            lambda keys: sum(len(chunk.text) for _, chunk in keys) < _MAX_INLINE_CHARS,
        )
        for piece in pieces:
            if isinstance(piece, int):
                tokens.append(piece)
            else:
                tokens.frombytes(ids[scope, piece])
