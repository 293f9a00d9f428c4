"""Greedy decoding through a cluster, checked against transformers."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from tests.support.tiny_models import load_reference_model

_WORDS = "the a ferry river stone light carries crosses old quiet morning town and then under of bridge"
_reference = cache(load_reference_model)


def make_prompt_text(seed, words):
    """Differs from the text of any other seed within its first block."""
    return f"{seed}: " + " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def make_greedy_request(content, max_tokens=8, **extras):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"messages": messages, "max_tokens": max_tokens, **settings, **extras}


def generate_and_verify(server, content, max_tokens=8, **extras):
    """Return the reply, with its receipt, once its tokens have been found equal to transformers'."""
    return generate_and_verify_batch(server, [content], max_tokens, **extras)[0]


def generate_and_verify_batch(server, contents, max_tokens=8, **extras):
    requests = [make_greedy_request(content, max_tokens, **extras) for content in contents]
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(
            pool.map(lambda request: server.request_json("/v1/chat/completions", request), requests)
        )
    for reply in replies:
        reply["receipt"] = server.request_json(f"/v1/receipts/{reply['id']}")
        prompt, output = reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
        assert len(output) == max_tokens
        # Each token is the likeliest after those before it, so greedy decoding gives the same ones.
        logits = _reference(server.model)(
            torch.tensor([prompt + output[:-1]]), logits_to_keep=max_tokens
        ).logits
        assert output == logits[0].argmax(-1).tolist()
    return replies


def get_cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
