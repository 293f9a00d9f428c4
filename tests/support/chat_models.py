"""Model directories without weights: small trained tokenizers, and a template for each tool format."""

import asyncio
import json
import random
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from kvferry.chat.codec import ChatCodec
from kvferry.chat.events import (
    FinishEvent,
    ReasoningDelta,
    TextDelta,
    TokensEvent,
    ToolCallDelta,
    ToolCallStart,
)
from kvferry.chat.request import GenerationRequest, Message, Tool
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import SequenceOutput
from kvferry.structured_output.manager import StructuredOutputManager

MAX_MODEL_LEN = 100_000
VOCAB_SIZE = 1100  # Larger than any of the tokenizers' vocabularies, as with real models.
SPECIAL_TOKENS = [
    "<|im_end|>",
    "<|im_start|>",
    "<s>",
    "<|start_header_id|>",
    "<|python_tag|>",
    "<|user|>",
    "<|tool|>",
]
EOS_TOKEN_ID = 0
TAGS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PLAIN_TEMPLATE = """{{ bos_token }}{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

# Like Qwen3's and GLM's, it rewrites history: reasoning before the last user message is dropped.
_WITH_TOOLS = """{% set ns = namespace(last=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{% endfor %}
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ note }}
{% if m.reasoning_content and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}
{%- for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thinking %}<think>{% endif %}{% endif %}"""
_FOR_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function={{ f.name }}>\n"
    + _FOR_EACH_ARGUMENT
    + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}"
    + _FOR_EACH_ARGUMENT
    + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    "glm_lines": "<tool_call>{{ f.name }}\n"
    + _FOR_EACH_ARGUMENT
    + "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n{% endfor %}</tool_call>",
    "llama3": "{% if loop.index > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    '<|start_header_id|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
}
TEMPLATES = {"plain": PLAIN_TEMPLATE} | {
    name: _WITH_TOOLS.replace("CALL", call) for name, call in _CALLS.items()
}
FORMATS = list(_CALLS)


def make_tool(name, /, required=True, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties) if required else []}
    return Tool(name=name, parameters=schema)


DOCK_TOOL = make_tool("dock", berth={"type": "integer"})
LABEL_TOOL = make_tool("label", text={"type": "string"})
TIDE_TOOL = Tool(name="tide")
TOOLS = (DOCK_TOOL, LABEL_TOOL, TIDE_TOOL)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def crate(name, schema):
    properties = {"cargo": {"$ref": "#/$defs/Crate"}}
    return Tool(
        name=name, parameters={"properties": properties, "required": ["cargo"], "$defs": {"Crate": schema}}
    )


VARIED_TOOLS = (
    *TOOLS,
    crate("load", {"type": "object", "properties": {"kg": INTEGER}, "required": ["kg"]}),
    crate("load_more", {"type": "string", "minLength": 2, "maxLength": 5}),
    make_tool(
        "stow", deck={"enum": [10, 20]}, memo={"type": ["string", "null"]}, side={"enum": ["port", "portal"]}
    ),
    make_tool(
        "hail", hull={"type": "string", "pattern": r"\w{3}-\d+"}, tag={"type": "string", "pattern": "^[ab]$"}
    ),
    make_tool("opt", required=False, a=INTEGER, ab={"type": "boolean"}, b={"type": "number", "minimum": 1.5}),
    make_tool(
        "mix", x={"anyOf": [STRING, {"type": "integer", "minimum": 5}, {"type": "array", "items": INTEGER}]}
    ),
    make_tool(
        "tree", format={"type": "string", "format": "int32"}, kids={"type": "array", "items": {"$ref": "#"}}
    ),
    make_tool("quote", said={"const": "<|im_end|> 港"}, any={}),
    Tool(name="free", parameters={"type": "object", "additionalProperties": INTEGER}),
    Tool(
        name="one",
        parameters={"anyOf": [make_tool("", a=INTEGER).parameters, make_tool("", b=STRING).parameters]},
    ),
)


def make_user_message(text):
    return Message(role="user", content=text)


def write_call(tool_format, name, arguments):
    """Return a call as a model would generate it in `tool_format`."""
    as_json = json.dumps(arguments, ensure_ascii=False)
    raw = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    if tool_format == "llama3":
        return f'{{"name": "{name}", "parameters": {as_json}}}'
    if tool_format == "qwen3_coder":
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in raw.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if tool_format.startswith("glm"):
        gap = "\n" * (tool_format == "glm_lines")
        body = "".join(f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in raw.items())
        return f"<tool_call>{name}{gap}{body}</tool_call>"
    return f'<tool_call>\n{{"name": "{name}", "arguments": {as_json}}}\n</tool_call>'


@cache
def _train_tokenizer(kind):
    corpus = [*TEMPLATES.values(), json.__doc__, random.__doc__, "港口，港口。 é, é\n\n  "]
    corpus += [write_call(tool_format, "dock", {"berth": 17, "text": "a"}) for tool_format in FORMATS] * 3
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
        tokenizer.decoder = decoders.Sequence(steps)
        alphabet = [chr(c) for c in range(33, 127)]
        trainer = BpeTrainer(
            vocab_size=700, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, max_token_length=6
        )
    else:
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        if kind == "qwen":
            tokenizer.normalizer = normalizers.NFC()
            steps = [
                pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = BpeTrainer(
            vocab_size=1000,
            special_tokens=SPECIAL_TOKENS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
    trainer.show_progress = False
    tokenizer.train_from_iterator(
        [line for text in corpus for line in text.replace("<|", "").split("|>")], trainer
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    spec = json.loads(tokenizer.to_str())
    if kind == "sentencepiece":
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return json.dumps(spec)


def make_cached_model_factory(tmp_path_factory):
    """Return a factory that creates one `ChatModelHarness` for each distinct set of arguments."""
    return cache(lambda *args, **kwargs: ChatModelHarness(tmp_path_factory.mktemp("chat"), *args, **kwargs))


class ChatModelHarness:
    """If `tags`, `<tool_call>` and similar tags are single tokens, as in the families that use them."""

    def __init__(self, directory: Path, template="hermes", kind="qwen", tags=True, generation_config=None):
        self.directory = directory
        self.tokenizer = Tokenizer.from_str(_train_tokenizer(kind))
        if tags:
            self.tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
        self.tokenizer.save(str(directory / "tokenizer.json"))
        config = {
            "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
            "bos_token": "<s>",
            "tokenizer_class": "PreTrainedTokenizerFast",
        }
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
        (directory / "generation_config.json").write_text(json.dumps(generation_config or {}))
        (directory / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
        self.codec = ChatCodec(directory)
        self.structured_output = StructuredOutputManager(directory, VOCAB_SIZE)

    def prepare(self, messages=(), max_model_len=MAX_MODEL_LEN, **fields):
        messages = tuple(messages) or (() if "prompt" in fields else (make_user_message("Ahoy"),))
        return asyncio.run(
            self.codec.prepare(GenerationRequest(messages=messages, **fields), max_model_len, VOCAB_SIZE)
        )

    def render_prompt(self, messages=(), **fields):
        return self.codec.detokenize(self.prepare(messages, **fields).tokens)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode_as_text(self, text):
        """Return tokens for `text` that are not control tokens."""
        return [token for character in text for token in self.encode(character)]

    def decode_output(self, output, finish="stop", chunks=None, **fields):
        """Decode scripted output, given as text or tokens, in chunks of the given sizes."""
        ids = self.encode(output) if isinstance(output, str) else list(output)
        ids += [EOS_TOKEN_ID] * (finish == "stop")
        decoder = self.prepare(**fields).choices[0].decoder
        events = []
        while not decoder.is_finished:
            size = next(chunks) if chunks else len(ids)
            chunk, ids = ids[:size], ids[size:]
            events += decoder.feed(SequenceOutput("r", chunk, None if ids else finish))
        return AggregatedEvents(events, decoder)

    def create_grammar_state(self, **fields):
        params = self.prepare(**fields).choices[0].params
        return self.structured_output.create_state(params.constraint, params.stop_token_ids, b"root")

    def get_allowed_tokens(self, grammar_state, drafts=()):
        """Return the tokens that each mask row of `grammar_state` allows."""
        masks = np.zeros((1 + len(drafts), ceil_div(VOCAB_SIZE, 32)), np.int32)
        with self.structured_output.fill_masks_in_background([(grammar_state, list(drafts))], masks):
            pass
        return [
            np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() for row in masks
        ]

    def accepts_output(self, output, **fields):
        """Return whether the masks allow all of `output`, followed by EOS."""
        grammar_state = self.create_grammar_state(**fields)
        for token in self.encode(output) if isinstance(output, str) else output:
            if grammar_state.is_finished or not grammar_state.count_valid_drafts([token]):
                return False
            grammar_state.accept_token(token)
        return grammar_state.error is None and (
            grammar_state.is_finished or EOS_TOKEN_ID in self.get_allowed_tokens(grammar_state)[0]
        )


class AggregatedEvents:
    """A choice's events, aggregated as a client would."""

    def __init__(self, events, decoder):
        self.events = events
        self.text = "".join(e.text for e in events if isinstance(e, TextDelta))
        self.reasoning = "".join(e.text for e in events if isinstance(e, ReasoningDelta))
        self.token_ids = [i for e in events if isinstance(e, TokensEvent) for i in e.ids]
        self.call_starts = [e for e in events if isinstance(e, ToolCallStart)]
        self.raw_calls = [
            (s.name, "".join(e.text for e in events if isinstance(e, ToolCallDelta) and e.index == s.index))
            for s in self.call_starts
        ]
        (finish,) = [e for e in events if isinstance(e, FinishEvent)]
        assert events[-1] is finish
        self.finish_reason, self.stop_string = finish.reason, finish.stop_string
        self.token_counts = decoder.num_completion_tokens, decoder.num_reasoning_tokens

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.raw_calls]

    def to_tuple(self):
        return (
            self.reasoning,
            self.text,
            self.raw_calls,
            self.token_ids,
            self.finish_reason,
            self.stop_string,
            self.token_counts,
        )
