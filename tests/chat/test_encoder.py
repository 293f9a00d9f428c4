"""The prompt encoder's cache and limits."""

import asyncio
import random

import pytest

from kvferry.chat.encoder import PromptEncoder
from kvferry.chat.tokenizer import ChatTokenizer, TextChunk
from kvferry.core.errors import RequestError

SCOPE = "tenant", ""


class CountingTokenizer(ChatTokenizer):
    num_chars = 0

    def encode(self, chunks):
        self.num_chars += sum(len(chunk.text) for chunk in chunks)
        return super().encode(chunks)


@pytest.fixture
def tokenizer(model):
    return CountingTokenizer(model.directory)


def generate_words(count, seed=0):
    return " ".join(random.Random(seed).choices(["port", "bow", "stern", "keel"], k=count))


async def test_concurrent_requests_tokenize_a_shared_prompt_once(tokenizer):
    encoder, shared = PromptEncoder(tokenizer), generate_words(10_000)
    tasks = [
        asyncio.create_task(encoder.encode(tokenizer.split_prompt([shared, "<|im_end|>", str(i)]), SCOPE))
        for i in range(10)
    ]
    await asyncio.sleep(0)
    tasks[0].cancel()  # Cancel the request that started the job.
    results = await asyncio.gather(*tasks[1:])
    assert len({tokens[:-1].tobytes() for tokens in results}) == 1
    assert tokenizer.num_chars == len(shared) + 10


async def test_only_new_text_is_tokenized_and_scopes_share_no_entries(tokenizer):
    encoder, text = PromptEncoder(tokenizer), generate_words(10_000)
    await encoder.encode(tokenizer.split_prompt([text]), SCOPE)
    await encoder.encode(tokenizer.split_prompt([text + " mast"]), SCOPE)
    assert tokenizer.num_chars < len(text) + 3000
    for scope in [("other", ""), ("tenant", "salt")]:
        tokenizer.num_chars = 0
        await encoder.encode(tokenizer.split_prompt([text]), scope)
        assert tokenizer.num_chars == len(text)


async def test_full_cache_evicts_entries_and_returns_correct_tokens(tokenizer, model):
    encoder, text = PromptEncoder(tokenizer, cache_bytes=10_000), generate_words(10_000)
    for _ in range(2):
        assert list(await encoder.encode(tokenizer.split_prompt([text]), SCOPE)) == model.encode(text)
    assert tokenizer.num_chars > 1.8 * len(text)


async def test_invalid_text_does_not_fail_a_concurrent_request(tokenizer, model):
    encoder, shared = PromptEncoder(tokenizer), TextChunk(generate_words(2000))
    invalid_result, valid_result = await asyncio.gather(
        encoder.encode([shared, TextChunk("\ud800")], SCOPE),
        encoder.encode([shared], SCOPE),
        return_exceptions=True,
    )
    assert isinstance(invalid_result, RequestError)
    assert list(valid_result) == model.encode(shared.text)


@pytest.mark.parametrize("unit", ["port ", "x"])
async def test_oversized_prompt_is_rejected_before_it_is_fully_tokenized(tokenizer, unit):
    with pytest.raises(RequestError, match="at least"):
        await PromptEncoder(tokenizer).encode(tokenizer.split_prompt([unit * 5_000_000]), SCOPE, limit=1000)
    assert tokenizer.num_chars < 600_000
