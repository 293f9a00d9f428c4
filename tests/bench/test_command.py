import asyncio
import json

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from kvferry.bench.plot import plot_results
from kvferry.bench.results import BenchResult
from kvferry.cli.main import app
from tests.support.gateway import find_free_port, format_tool_call, get_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")
ONE_REQUEST = "--agents", 1, "--turns", 1, "--shared", "1x0", "--output-tokens", 4


async def run_bench(*arguments, status=0):
    result = await asyncio.to_thread(
        CliRunner().invoke, app, ["bench", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def urls(api, monkeypatch):
    """Script the model to generate up to the token limit, inside a tool call if one is required."""

    def generate_output(request):
        requires_call = request.params.constraint and "write_notes" in request.params.constraint.grammar
        return (
            get_tokenizer()
            .encode(format_tool_call("write_notes", notes=["wave " * 99]) if requires_call else " wave" * 99)
            .ids
        )

    monkeypatch.setattr(api.worker, "script", generate_output)
    return api.url, f"grpc://{api.address}"


def read_results(path):
    return msgspec.convert(json.loads(path.read_text())["runs"], list[BenchResult])


async def test_agents_over_both_protocols(api, urls, tmp_path):
    options = (
        "--agents",
        "1,4",
        "--turns",
        2,
        "--shared",
        "1x64,2x256",
        "--output-tokens",
        8,
        "--tool-seconds",
        0,
    )
    output = await run_bench(*urls, *options, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png")
    results = read_results(tmp_path / "a.json")
    assert [(run.url, run.load) for run in results] == [
        (url, n) for url in urls for n in ("1 agent", "4 agents")
    ]
    assert [(run.summary.completed, run.summary.output_tokens) for run in results] == [(2, 16), (8, 64)] * 2
    assert results[1].summary.prompt_tokens == pytest.approx(results[3].summary.prompt_tokens, abs=8)
    for single_agent in results[::2]:  # Runs share no text, so only the second turn hits the cache.
        assert 0.35 < single_agent.summary.cached_tokens / single_agent.summary.prompt_tokens < 0.5
    assert "assistant\n" + " wave" * 8 in api.last_prompt
    assert output.count("4 agents") >= 2 and all(url in output for url in urls)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    line = plot_results(results).axes[1].lines[1]
    assert list(line.get_xdata()) == [run.summary.output_tokens_per_s for run in results[2:]]
    assert list(line.get_ydata()) == [run.summary.per_token_ms.p50 for run in results[2:]]


async def test_both_protocols_request_the_same_constraints(api, urls, tmp_path):
    options = "--agents", 1, "--turns", 1, "--output-tokens", 40, "--constraint", "none,json,regex,tool"
    await run_bench(*urls, *options, "--json", tmp_path / "a.json")
    assert all(
        run.summary.output_tokens == 40 and run.summary.first_token_ms
        for run in read_results(tmp_path / "a.json")
    )
    sent = [request.params.constraint for request in api.worker.requests[-8:]]
    assert (
        sent[:4] == sent[4:]
        and sent[0] is None
        and len({constraint.grammar for constraint in sent[1:4]}) == 3
    )


async def test_a_trace_is_replayed_and_its_failures_are_counted(urls, tmp_path):
    requests = [(0, 1024, [0, 1]), (30, 1100, [0, 1, 2]), (40, 5000, [*range(10)]), (50, 9000, [*range(18)])]
    lines = [
        {"timestamp": t, "input_length": n, "output_length": 4, "hash_ids": ids} for t, n, ids in requests
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = await run_bench(
        *urls, "--trace", trace, "--max-model-len", 8000, "--json", tmp_path / "a.json", status=1
    )
    assert "Left out 1 of 4" in output and output.count("1 failed") == 2
    for run in read_results(tmp_path / "a.json"):
        assert (run.summary.completed, run.summary.cached_tokens) == (2, 1024)
        assert ["4096" in message for message in run.summary.errors] == [True]


USAGE = '{"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}'


@pytest.mark.parametrize(
    ("stream", "status", "expected_text"),
    [
        (
            ': ping\r\n\r\ndata:{"choices": [{"delta": {"reasoning": "a"}}]}\r\n\r\ndata: ' + USAGE,
            0,
            "were short",
        ),
        ('data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]\n\n', 1, "without token counts"),
        ('data: {"error": {"message": "sunk"}}\n\n', 1, "sunk"),
        ("data: <html>\n\n", 1, "not in OpenAI's format"),
    ],
)
async def test_third_party_stream_is_parsed_or_reported(stream, status, expected_text):
    async def complete(request):
        assert request.headers["Authorization"] == "Bearer red"
        return web.Response(text=stream, content_type="text/event-stream")

    application = web.Application()
    application.router.add_post("/llm/v1/chat/completions", complete)
    async with TestServer(application) as server:
        options = "--model", "barge", "--api-key", "red"
        assert expected_text in await run_bench(
            server.make_url("/llm/v1/"), *options, *ONE_REQUEST, status=status
        )


async def test_unusable_server_fails_the_benchmark_immediately(api, urls):
    for scheme in ("http", "grpc"):
        assert "onnect" in await run_bench(f"{scheme}://127.0.0.1:{find_free_port()}", *ONE_REQUEST, status=1)
    for url in urls:
        assert "`barge` does not exist" in await run_bench(url, "--model", "barge", *ONE_REQUEST, status=1)
        api.worker.step_gate.clear()
        assert "--timeout" in await run_bench(
            url, "--timeout", 0.3, "--model", "ferry", *ONE_REQUEST, status=1
        )


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--agents", "4,0"], "--agents takes"),
        (["--shared", "16k"], "COUNTxTOKENS"),
        (["--constraint", "xml"], "--constraint takes"),
        (["--tool-seconds", "inf"], "finite"),
        (["--speed", "2"], "needs --trace"),
        (["--trace", "t.jsonl", "--turns", "2"], "does not apply"),
        (["--trace", "t.jsonl", "--speed", "nan"], "--speed takes"),
        (["--trace", "t.jsonl"], "No such file"),
        (["--trace", "t.jsonl", "--json", "t.jsonl"], "different files"),
        (["--plot", "a.gif"], "--plot takes"),
        (["--json", "missing/a.json"], "Cannot write"),
        (["127.0.0.1:1"], "must look like"),
    ],
)
async def test_invalid_option_is_reported(api, urls, tmp_path, monkeypatch, arguments, expected_text):
    monkeypatch.chdir(tmp_path)
    assert expected_text in await run_bench(*arguments, api.url, status=1)
    assert not api.worker.requests
