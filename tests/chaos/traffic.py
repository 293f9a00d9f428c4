"""Streaming clients that compare every reply with that of a baseline run without faults."""

import http.client
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_WORDS = "the a ferry river stone light carries crosses old quiet morning town and then under of bridge"
_STRING = {"type": "string", "minLength": 20, "maxLength": 40}
_SCHEMA = {
    "type": "object",
    "properties": {"city": _STRING, "unit": {"enum": ["celsius", "kelvin"]}, "note": _STRING},
    "required": ["city", "unit", "note"],
    "additionalProperties": False,
}
_KINDS = [
    {"ignore_eos": True},
    {"ignore_eos": True, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"ignore_eos": True, "temperature": 0.8, "seed": 7},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}},
    {
        "tools": [
            {"type": "function", "function": {"name": "weather", "parameters": _SCHEMA, "strict": True}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    },
]
_SALTS = 6


def make_requests(seed, count):
    """Short turns under a few shared prefixes: greedy, penalised, seeded, in JSON and as a tool call."""
    rng = random.Random(seed)

    def make_words(min_words, max_words):
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(min_words, max_words)))

    systems = [make_words(20, 80) for _ in range(4)]
    return [
        {
            "messages": [
                {"role": "system", "content": rng.choice(systems)},
                {"role": "user", "content": make_words(2, 50)},
            ],
            "max_tokens": rng.randint(30, 130),
            "temperature": 0,
        }
        | _KINDS[number % len(_KINDS)]
        for number in range(count)
    ]


class Refused(Exception):
    """Raised for a retryable status that arrives before any output."""


def stream_reply(server, request, on_chunk=lambda count: False):
    """Return the response id and its deterministic fields, or None once `on_chunk` requests a disconnect."""
    extras = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    reply = {"text": "", "tokens": [], "call": ""}
    with server.open_response("/v1/chat/completions", request | extras) as response:
        if response.status in (429, 503):
            raise Refused
        assert response.status == 200, response.read()
        for count, line in enumerate(line for line in response if line.startswith(b"data: ")):
            if line.strip() == b"data: [DONE]":
                return chunk["id"], reply  # noqa: F821
            if on_chunk(count):
                return None
            chunk = json.loads(line[6:])
            assert "error" not in chunk, chunk["error"]["message"]
            if usage := chunk.get("usage"):
                assert usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"]
                reply["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
            for choice in chunk["choices"]:
                reply["text"] += choice["delta"].get("content") or ""
                reply["tokens"] += choice.get("token_ids") or []
                reply["finish"] = choice["finish_reason"]
                for call in choice["delta"].get("tool_calls") or []:
                    reply["call"] += call["function"].get("name", "") + call["function"].get("arguments", "")
    raise ConnectionError("the stream was cut")


class TrafficGenerator:
    """Records the baseline. Inside `with`, clients repeat its requests and `counts` has the outcomes."""

    def __init__(self, server, seed, *, distinct=40, clients=8):
        self.server = server
        self.counts = Counter()
        self.failures = []
        self.transfers = []
        self.gateways_killed_at = []
        self._requests = make_requests(seed, distinct)
        with ThreadPoolExecutor(4) as pool:
            self._baseline_replies = list(
                pool.map(lambda request: stream_reply(server, request)[1], self._requests)
            )
        assert all(reply["tokens"] for reply in self._baseline_replies) and any(
            reply["call"] for reply in self._baseline_replies
        )
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._threads = [
            threading.Thread(target=self._run_client, args=[random.Random(f"{seed} {n}")], daemon=True)
            for n in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop_event.set()
        for thread in self._threads if kind is None else ():
            thread.join()
        assert not self.failures, "\n".join([f"{len(self.failures)} failed:", *self.failures[:8]])

    def increment_counts(self, *names):
        with self._lock:
            self.counts.update(names)

    def abort_many_requests(self, rng, size=48):
        """Disconnect from many requests at once, each within its first chunks."""

        def abort(request, after):
            try:
                if stream_reply(self.server, request, lambda count: count >= after) is None:
                    self.increment_counts("aborted")
            except (Refused, OSError, http.client.HTTPException):
                pass

        requests = [rng.choice(self._requests) | {"cache_salt": str(rng.random())} for _ in range(size)]
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(abort, requests, [rng.choice([0, 0, 1, 3]) for _ in requests]))

    def _run_client(self, rng):
        while not self._stop_event.is_set():
            number = rng.randrange(len(self._requests))
            # A few salts produce hits, misses and evictions.
            request = self._requests[number] | {"cache_salt": str(rng.randrange(_SALTS))}
            try:
                response_id, reply = self.send_with_retries(request)
                assert reply == self._baseline_replies[number], self._describe_mismatch(
                    number, response_id, reply
                )
                self.increment_counts("finished", *self._list_events(response_id, reply))
            except Exception as error:
                self.failures.append(f"{time.strftime('%X')} {type(error).__name__}: {error}")

    def send_with_retries(self, request):
        """Retries as client libraries do: after a refusal, and after the death of a gateway."""
        while True:
            started = time.monotonic()
            try:
                return stream_reply(self.server, request)
            except Refused:
                self.increment_counts("refused, then retried")
            except (OSError, http.client.HTTPException):
                if not any(moment > started - 30 for moment in self.gateways_killed_at):
                    raise
                self.increment_counts("cut with its gateway, then retried")
            time.sleep(0.25)

    def _fetch_receipt(self, response_id):
        with suppress(AssertionError, OSError, http.client.HTTPException):  # Redis or a gateway is down
            return self.server.request_json(f"/v1/receipts/{response_id}")

    def _describe_mismatch(self, number, response_id, reply):
        expected, receipt = self._baseline_replies[number], self._fetch_receipt(response_id)
        return f"request {number}: {reply} != {expected}; receipt: {receipt}"

    def _list_events(self, response_id, reply):
        if not (receipt := self._fetch_receipt(response_id)):
            return ["receipt unavailable"]
        self.transfers += receipt["transfers"]
        moves = [move for move in receipt["migrations"] if move["output_tokens"]]
        return [
            *(f"{transfer['direction']} {transfer['status']}" for transfer in receipt["transfers"]),
            *("lease ran out" if "silent" in why else "fallback" for why in receipt["fallbacks"]),
            *["migrated before its first token"] * (len(receipt["migrations"]) - len(moves)),
            *["migrated mid tool call" if reply["call"] else "migrated mid stream"] * len(moves),
        ]
