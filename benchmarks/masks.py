"""Measure the CPU time that grammars use in a step of 96 sequences, with randomly sampled allowed tokens.

python benchmarks/masks.py MODEL_DIRECTORY
"""

import asyncio
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kvferry.bench.constraints import make_unbounded_regex, make_unbounded_schema
from kvferry.chat.codec import ChatCodec
from kvferry.chat.request import GenerationRequest, Message, OutputFormat, Tool
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import SamplingParams
from kvferry.core.tokenizer_utils import read_optional_json
from kvferry.structured_output.manager import StructuredOutputManager

SEQUENCES, STEPS, REPLY_TOKENS = 96, 100, 200
WRITE = Tool(name="write", parameters={"properties": {"text": {"type": "string"}}, "required": ["text"]})
FORMATS = {
    "any JSON": OutputFormat("json"),
    "strings with maxLength": OutputFormat("json_schema", json.dumps(make_unbounded_schema(REPLY_TOKENS))),
    "choice": OutputFormat("choice", ("positive", "negative", "neutral")),
    "regex of words": OutputFormat("regex", make_unbounded_regex(REPLY_TOKENS)),
    "regex with a text field": OutputFormat("regex", r"Reason: [\w ,.]{20,400}\nAnswer: (yes|no)"),
    "regex of bounded lines": OutputFormat("regex", r"(- [^\n]{10,80}\n){5}"),
    "regex that ends words with a class": OutputFormat("regex", r"(\w+\s){20,50}"),
    "GBNF of lines": OutputFormat("gbnf", 'root ::= ("- " [^\\r\\n]+ "\\n")+'),
    "Lark of words": OutputFormat("lark", 'start: (WORD (" " WORD)* ". ")+\nWORD: /[a-zA-Z]+/'),
}


def create_wide_tool(num_properties: int) -> Tool:
    """Return a tool with optional arguments in any order. Values are short, so most masks are for keys."""
    schemas = [
        {"type": "boolean"},
        {"enum": ["low", "high"]},
        {"type": "integer", "minimum": 0, "maximum": 99},
    ]
    properties = {f"option_{index}": schemas[index % len(schemas)] for index in range(num_properties)}
    return Tool(name="configure", parameters={"properties": properties})


CASES: dict[str, dict[str, Any]] = {
    "text under auto": {"tools": (WRITE,)},
    "required call": {"tools": (WRITE,), "tool_choice": "required"},
    **{
        f"call with {count} optional arguments": {
            "tools": (create_wide_tool(count),),
            "parallel_tool_calls": False,
            "tool_choice": "required",
        }
        for count in (8, 64, 512)
    },
    "short calls and the text after them": {"tools": (create_wide_tool(8),), "tool_choice": "required"},
} | {name: {"output_format": output_format} for name, output_format in FORMATS.items()}


def measure_steps(
    manager: StructuredOutputManager, params: SamplingParams, vocab_size: int
) -> list[tuple[float, float]]:
    """Return each step's seconds for masks and for accepting tokens. Finished sequences are replaced."""
    assert params.constraint is not None
    create = partial(manager.create_state, params.constraint, params.stop_token_ids, b"")
    rng, masks = np.random.default_rng(0), np.zeros((SEQUENCES, ceil_div(vocab_size, 32)), np.int32)
    batch, seconds = [create() for _ in masks], []
    for _ in range(STEPS):
        start = time.process_time()
        with manager.fill_masks_in_background([(grammar_state, []) for grammar_state in batch], masks):
            pass
        mask_seconds = time.process_time() - start
        allowed = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").view(bool)
        tokens = [int(rng.choice(np.flatnonzero(row))) for row in allowed]
        start = time.process_time()
        for grammar_state, token in zip(batch, tokens, strict=True):
            grammar_state.accept_token(token)
            for forced in grammar_state.get_forced_tokens():
                grammar_state.accept_token(forced)
        seconds.append((mask_seconds, time.process_time() - start))
        batch = [create() if grammar_state.is_finished else grammar_state for grammar_state in batch]
    return seconds


def main(directory: Path) -> None:
    vocab_size = read_optional_json(directory, "config.json")["vocab_size"]
    codec, manager = ChatCodec(directory), StructuredOutputManager(directory, vocab_size)
    for name, fields in CASES.items():
        request = GenerationRequest(messages=(Message(role="user", content="Go"),), **fields)
        prepared = asyncio.run(codec.prepare(request, 32768, vocab_size))
        masks, tokens = np.array(measure_steps(manager, prepared.choices[0].params, vocab_size)).T * 1e3
        print(
            f"{name:36} masks {masks.mean():5.1f} ms, at most {masks.max():5.1f}; tokens {tokens.mean():.1f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
