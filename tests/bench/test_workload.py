import gzip
import json
from collections import Counter
from os.path import commonprefix

import pytest

from kvferry.bench.results import RequestSample, summarize_samples
from kvferry.bench.target import BenchUsage
from kvferry.bench.text import WORDS, generate_filler_text
from kvferry.bench.trace import read_trace, trace_to_conversations
from kvferry.bench.workload import AgentWorkload, BenchError, PrefixTreeLevel, render_prompt
from tests.support.gateway import get_tokenizer

RECORDS = [
    {"timestamp": 5000, "input_length": 10, "output_length": 3, "hash_ids": [0, 1, 2]},
    {"timestamp": 3000, "input_length": 4, "output_length": 0, "hash_ids": [7], "note": "ignored"},
    {"timestamp": 5000.5, "input_length": 9, "output_length": 5, "hash_ids": [0, 1, 3]},
]
TRACE = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def count_shared_words(first, second):
    return len(commonprefix([first.split(), second.split()]))


def test_filler_has_a_token_for_each_word():
    assert len(set(WORDS)) == len(WORDS) == 256
    assert len(get_tokenizer().encode(" " + generate_filler_text("key", 5000)).ids) == 5000


def test_nested_prefixes_form_a_balanced_tree():
    workload = AgentWorkload(
        shared=[PrefixTreeLevel(1, 50), PrefixTreeLevel(2, 30), PrefixTreeLevel(3, 20)],
        turns=3,
        task_tokens=100,
        result_tokens=40,
        output_tokens=8,
        tool_seconds=2,
        jitter=0.25,
    )
    conversations = workload.generate_conversations(12)
    systems = [render_prompt(conversation.system, "a") for conversation in conversations]
    assert Counter(count_shared_words(systems[0], other) for other in systems[1:]) == {50: 6, 80: 4, 100: 1}
    assert count_shared_words(systems[0], render_prompt(conversations[0].system, "b")) == 0
    assert (
        len(
            {render_prompt(turn.pieces, "a") for conversation in conversations for turn in conversation.turns}
        )
        == 36
    )
    for task, *results in (conversation.turns for conversation in conversations):
        assert task.pause_s == 0 and 75 <= task.pieces[0].tokens <= 125
        assert all(1.5 <= turn.pause_s <= 2.5 and 30 <= turn.pieces[0].tokens <= 50 for turn in results)
    assert workload.generate_conversations(5) == conversations[:5]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.jsonl", TRACE),
        ("packed.jsonl.gz", gzip.compress(TRACE)),
        ("windows.jsonl", b"\xef\xbb\xbf" + TRACE.replace(b"\n", b"\r\n\r\n")),
    ],
)
def test_trace_preserves_lengths_shared_prefixes_and_arrival_times(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    turns = [
        conversation.turns[0]
        for conversation in trace_to_conversations(read_trace(tmp_path / name, 4), 4, speed=2)
    ]
    assert [(turn.pause_s, turn.output_tokens) for turn in turns] == [(0, 1), (1, 3), (1.00025, 5)]
    prompts = [render_prompt(turn.pieces, "a") for turn in turns]
    assert [len(prompt.split()) for prompt in prompts] == [4, 10, 9]
    assert (count_shared_words(*prompts[:2]), count_shared_words(*prompts[1:])) == (0, 8)
    assert [record.input_length for record in read_trace(tmp_path / name, 4, limit=1)] == [10]


@pytest.mark.parametrize(
    ("name", "data", "expected_message"),
    [
        ("a.jsonl", b"\n", "no requests"),
        ("a.jsonl", TRACE + b'{"timestamp": 1}', "line 4: .*input_length"),
        ("a.jsonl", TRACE[:-9], "line 3: .*truncated"),
        ("a.jsonl", TRACE.replace(b"3000", b"-1"), "line 2: .*timestamp"),
        ("a.jsonl", TRACE.replace(b"[7]", b"[7, 8]"), "line 2: .*--trace-block"),
        ("a.jsonl", gzip.compress(TRACE), r"end in \.gz"),
        ("a.gz", TRACE, "Not a gzipped file"),
        ("a.gz", gzip.compress(TRACE)[:-20], "ended before"),
        ("a.gz", gzip.compress(b" " * (1 << 24), 1), "line 1: .*characters or more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_trace_is_rejected_with_the_cause(tmp_path, name, data, expected_message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BenchError, match=expected_message):
        read_trace(tmp_path / name, 4)


def test_summary_statistics():
    samples = [RequestSample(BenchUsage(100, 50, 11), 11, n / 10, n / 10 + 0.2) for n in range(1, 12)]
    textless_sample = RequestSample(BenchUsage(100, None, 1), 11, None, 1.0)
    summary = summarize_samples([*samples, textless_sample, "lost", "lost"], duration_s=2)
    assert (summary.completed, summary.short, summary.errors) == (12, 1, {"lost": 2})
    assert (summary.prompt_tokens, summary.cached_tokens, summary.output_tokens_per_s) == (1200, 550, 61)
    assert (summary.first_token_ms.p50, summary.first_token_ms.p90) == pytest.approx((600, 1000))
    assert summary.per_token_ms.mean == pytest.approx(20)
    assert (
        summarize_samples([textless_sample], 1).cached_tokens
        is summarize_samples([textless_sample], 1).per_token_ms
        is None
    )
