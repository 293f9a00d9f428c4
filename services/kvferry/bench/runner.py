"""Runs conversations against a server and measures each request's latency."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from msgspec import Struct

from kvferry.bench.constraints import ConstraintType
from kvferry.bench.results import BenchResult, RequestSample, summarize_samples
from kvferry.bench.target import BenchRequest, BenchTarget, BenchUsage
from kvferry.bench.workload import BenchConversation, BenchError, PromptPiece, render_prompt

_HOST_PATTERN = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])"  # Excludes credentials, as reports include the URL.


class BenchRun(Struct, frozen=True, kw_only=True):
    """The configuration of one table row and one plot point."""

    url: str
    constraint: ConstraintType
    load: str  # A label such as "32 agents".
    conversations: Sequence[BenchConversation]
    seed: str


class BenchSettings(Struct, frozen=True, kw_only=True):
    model: str | None = None  # None selects the first model that the server lists.
    api_key: str | None = None
    temperature: float = 1.0
    timeout_s: float = 600.0  # Per request.


async def warm_up(run: BenchRun, settings: BenchSettings) -> str:
    """Send one small request like those of `run` to detect errors early, and return the model name."""
    async with _connect_target(run.url, settings.api_key) as target:
        try:
            async with _enforce_timeout(settings.timeout_s):
                model = settings.model or await target.get_default_model()
            message = {"role": "user", "content": render_prompt([PromptPiece("warm", 16)], run.seed)}
            await _ConversationRunner(target, run, settings, model).send_request([message], 8)
        except BenchError as error:
            raise BenchError(f"{run.url}: {error}") from error
    return model


async def run_benchmark(
    run: BenchRun, settings: BenchSettings, model: str, advance: Callable[[int], None]
) -> BenchResult:
    """Execute `run`, calling `advance` with the number of requests that just finished or were skipped."""
    async with _connect_target(run.url, settings.api_key) as target:
        runner = _ConversationRunner(target, run, settings, model)
        started_cpu_s, started_s = time.process_time(), time.perf_counter()
        results = await asyncio.gather(
            *(runner.run_conversation(conversation, advance) for conversation in run.conversations)
        )
        duration_s, cpu_s = time.perf_counter() - started_s, time.process_time() - started_cpu_s
    return BenchResult(
        url=run.url,
        model=model,
        constraint=run.constraint,
        load=run.load,
        seed=run.seed,
        generator_cpu_share=cpu_s / duration_s,
        summary=summarize_samples([outcome for outcomes in results for outcome in outcomes], duration_s),
    )


class _ConversationRunner:
    def __init__(self, target: BenchTarget, run: BenchRun, settings: BenchSettings, model: str) -> None:
        self._target = target
        self._run = run
        self._settings = settings
        self._model = model

    async def run_conversation(
        self, conversation: BenchConversation, advance: Callable[[int], None]
    ) -> list[RequestSample | str]:
        """Return one sample per request. A failure adds its error message and ends the conversation."""
        system = render_prompt(conversation.system, self._run.seed)
        messages = [{"role": "system", "content": system}] if system else []
        outcomes: list[RequestSample | str] = []
        for turn_index, turn in enumerate(conversation.turns):
            await asyncio.sleep(turn.pause_s)
            messages.append({"role": "user", "content": render_prompt(turn.pieces, self._run.seed)})
            try:
                reply, sample = await self.send_request(messages, turn.output_tokens)
            except BenchError as error:
                advance(len(conversation.turns) - turn_index)
                return [*outcomes, str(error)]
            messages.append({"role": "assistant", "content": reply})
            outcomes.append(sample)
            advance(1)
        return outcomes

    async def send_request(
        self, messages: list[dict[str, str]], output_tokens: int
    ) -> tuple[str, RequestSample]:
        request = BenchRequest(
            model=self._model,
            messages=messages,
            output_tokens=output_tokens,
            temperature=self._settings.temperature,
            constraint=self._run.constraint,
        )
        texts: list[str] = []
        usage, ttft_s, started_s = None, None, time.perf_counter()
        async with _enforce_timeout(self._settings.timeout_s):
            async for item in self._target.stream(request):
                if isinstance(item, BenchUsage):
                    usage = item
                    continue
                if not texts:
                    ttft_s = time.perf_counter() - started_s
                texts.append(item)
        latency_s = time.perf_counter() - started_s
        if usage is None:
            raise BenchError("the stream ended without token counts")
        return "".join(texts), RequestSample(usage, output_tokens, ttft_s, latency_s)


@asynccontextmanager
async def _enforce_timeout(timeout_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise BenchError(f"no complete reply within {timeout_s:g} s (--timeout)") from None


@asynccontextmanager
async def _connect_target(url: str, api_key: str | None) -> AsyncIterator[BenchTarget]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise BenchError("--api-key must be printable ASCII.")
    target: BenchTarget
    if match := re.fullmatch(rf"(https?://{_HOST_PATTERN}(?::[0-9]+)?)(/[^?#\s]*)?", url):
        from kvferry.bench.http_target import HttpTarget

        target = HttpTarget(match[1] + ((match[2] or "").rstrip("/") or "/v1"), api_key)
    elif match := re.fullmatch(rf"(grpcs?://{_HOST_PATTERN}:[0-9]+)/?", url):
        from kvferry.bench.grpc_target import GrpcTarget

        try:
            target = GrpcTarget(match[1], api_key)
        except ValueError as error:
            raise BenchError(str(error)) from error
    else:
        raise BenchError(
            "A URL must look like http://HOST:PORT, https://HOST/PATH/v1 or grpc(s)://HOST:PORT."
        )
    try:
        yield target
    finally:
        await target.close()
