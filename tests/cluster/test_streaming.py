"""A real cluster whose KV cache is smaller than its requests."""

import random
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.server import ServerProcess
from tests.support.tiny_models import load_reference_model, save_tiny_model


def test_contexts_larger_than_the_pool_are_served_exactly(tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    reference, tokenizer = (
        load_reference_model(directory),
        Tokenizer.from_file(str(directory / "tokenizer.json")),
    )
    prompts = [make_random_prompt(random.Random(length), length) for length in (1500, 505, 40)]
    flags = "--dtype", "float32", "--prefill", 0, "--kv-cache-gb", 512 / 2**20, "--host-cache-gb", 0.01
    with ServerProcess(tmp_path, directory, *flags, "--max-num-batched-tokens", 128) as server:

        def complete(prompt):
            request = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
            return server.request_json("/v1/completions", request)

        expected = [tokenizer.decode(generate_reference_tokens(reference, prompt, 16)) for prompt in prompts]
        assert server.wait_until_ready().request_json("/v1/models")["data"][0]["max_model_len"] == 2048
        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(complete, prompts))
        assert [reply["choices"][0]["text"] for reply in replies] == expected
        moves = [server.request_json(f"/v1/receipts/{reply['id']}")["transfers"] for reply in replies]
        assert [[m["status"] for m in ms if m["direction"] == "stream"] for ms in moves] == [
            ["ok"] * 2,
            ["ok"],
            [],
        ]
        assert complete(prompts[0])["usage"]["prompt_tokens_details"]["cached_tokens"] >= 1472
        server.wait_until_idle()
