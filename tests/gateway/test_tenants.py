"""Named tenants, admin keys and the confidentiality of keys and prompts."""

import json
import logging
import subprocess
import sys
from hashlib import sha256

import pytest
import redis

from kvferry.core.errors import StartupError
from kvferry.gateway.auth.tenants import read_tenants
from tests.support.gateway import run_scripted_gateway

KEYS_FILE = f"""
[harbour]
keys = ["old-pennant", "sha256:{sha256(b"new-pennant").hexdigest()}"]
requests_per_minute = 600

[lighthouse]
keys = ["lamp"]
best_priority = -5

[pilots]
keys = ["whistle"]
admin = true
"""
OLD_KEY, NEW_KEY, OTHER_KEY, ADMIN_KEY = (
    {"x-api-key": key} for key in ("old-pennant", "new-pennant", "lamp", "whistle")
)


@pytest.fixture
def tenants(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS_FILE)
    return read_tenants(keys_file=tmp_path / "keys.toml")


async def test_prefix_cache_is_shared_within_a_tenant_and_isolated_between_tenants(tenants):
    async with run_scripted_gateway(tenants=tenants) as api:

        async def get_cached_tokens(headers, **fields):
            reply = await api.chat("keel " * 99, headers=headers, **fields)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert await get_cached_tokens(OLD_KEY) == 0 < await get_cached_tokens(NEW_KEY)
        for salt in ("", "harbour", "harbour\0", "\0"):
            assert (
                await get_cached_tokens(OTHER_KEY, cache_salt=salt)
                == await get_cached_tokens(ADMIN_KEY, cache_salt=salt)
                == 0
            )
        digest = KEYS_FILE.split('"')[3]
        await api.chat(headers={"x-api-key": digest}, status=401)


async def test_only_admins_see_cross_tenant_statistics(tenants):
    async with run_scripted_gateway(tenants=tenants) as api:
        before = await api.get("/v1/cluster", headers=OTHER_KEY)
        await api.chat("keel " * 99, headers=OLD_KEY)
        assert await api.get("/v1/cluster", headers=OTHER_KEY) == before
        assert before["workers"] == [{"id": "decode-0", "role": "decode", "alive": True}]
        assert "blocks_cached" in (await api.get("/v1/cluster", headers=ADMIN_KEY))["workers"][0]
        for path in ("/metrics", "/v1/tenants"):
            assert (await api.get(path, headers=OLD_KEY, status=403))["error"]["code"] == "admin_required"
            listed = await api.get(path, headers=ADMIN_KEY)
        rows = [
            (tenant["name"], tenant["requests_per_minute"], tenant["totals"]["responses"])
            for tenant in listed["data"]
        ]
        assert rows == [("harbour", 600, 1), ("lighthouse", None, 0), ("pilots", None, 0)]


@pytest.mark.parametrize("use_redis", [False, True])
async def test_segments_receipts_and_outcomes_are_isolated_by_tenant(
    tenants, redis_url, use_redis, monkeypatch
):
    monkeypatch.setattr("kvferry.gateway.storage.segment_cache.MAX_TENANT_BYTES", 2000)
    async with run_scripted_gateway(
        tenants=tenants, cluster={"redis_url": redis_url if use_redis else None}
    ) as api:
        api.queue_replies("saffron")
        first = (await api.chat(headers=OLD_KEY | {"x-task-id": "t"}, segment_reuse={}))["id"]
        segment_fields = {"segments": {"a": {"response_id": first}}}
        for other_headers in OTHER_KEY, ADMIN_KEY:
            await api.chat("{{a}}", headers=other_headers, status=404, **segment_fields)
            body = {"messages": [{"role": "user", "content": "{{a}}"}], **segment_fields}
            await api.post("/tokenize", body, headers=other_headers, status=404)
            await api.get(f"/v1/receipts/{first}", headers=other_headers, status=404)
            await api.post(
                "/v1/outcomes", {"task_id": "t", "accepted": True, "verifier": "v"}, headers=other_headers
            )
        for _ in range(10):  # Exceeds MAX_TENANT_BYTES.
            await api.chat(headers=OTHER_KEY, segment_reuse={})
        await api.chat("{{a}}", headers=NEW_KEY, **segment_fields)
        assert "saffron" in api.last_prompt
        receipt = await api.get(f"/v1/receipts/{first}", headers=NEW_KEY)
        assert "accepted" not in receipt["kinds"][-1]["facts"]


async def test_sole_tenant_sees_load_but_is_not_an_admin():
    async with run_scripted_gateway(api_keys=["lamp"]) as api:
        await api.get("/metrics", headers=OTHER_KEY)
        await api.get("/v1/tenants", headers=OTHER_KEY, status=403)


async def test_priority_is_limited_only_by_best_priority(tenants):
    async with run_scripted_gateway(tenants=tenants) as api:
        for headers, requested, expected in (
            (OLD_KEY, -9, -9),
            (OLD_KEY, 3, 3),
            (OTHER_KEY, -9, -5),
            (ADMIN_KEY, -9, -9),
        ):
            await api.chat(headers=headers, priority=requested)
            assert api.last_request.priority == expected


async def test_no_key_or_prompt_reaches_logs_metrics_receipts_or_redis(tenants, redis_url, caplog):
    caplog.set_level(logging.DEBUG)
    cluster = {"redis_url": redis_url, "prefill": 1, "prefill_at": "remote"}
    async with run_scripted_gateway(tenants=tenants, cluster=cluster) as api:
        await api.chat("{{q}}", headers=OLD_KEY, segments={"q": {"text": "saffron"}}, segment_reuse={})
        await api.post("/v1/embeddings", {"input": "saffron"}, headers=OLD_KEY)
        api.queue_replies("saffron")
        reply = await api.chat("saffron " * 99, headers=OLD_KEY, cache_salt="saffron", user="saffron")
        await api.chat(headers=OLD_KEY, model="saffron", status=404)
        await api.chat(headers={"x-api-key": "saffron"}, status=401)
        await api.chat(headers=OLD_KEY, structured_outputs={"regex": "saffron("}, status=400)
        receipt = await api.get(f"/v1/receipts/{reply['id']}", headers=OLD_KEY)
        admin_replies = [
            await api.get(path, headers=ADMIN_KEY) for path in ("/metrics", "/v1/cluster", "/v1/tenants")
        ]
        text = json.dumps([receipt, admin_replies]) + repr(api.gateway.config) + caplog.text
    with redis.Redis.from_url(redis_url) as redis_client:
        redis_client.config_set("rdbcompression", "no")
        text += repr([(key, redis_client.dump(key)) for key in redis_client.scan_iter()])
    assert receipt["transfers"][0]["last_block_hash"] and reply["id"] in text
    for secret in (
        "saffron",
        "pennant",
        "whistle",
        api.last_request.root.hex(),
        api.last_request.hashes[-16:].hex(),
    ):
        assert secret not in text


def test_keys_are_redacted_from_the_process_list():
    program = (
        "from kvferry.cli.arguments import hide_arguments; hide_arguments('--key');"
        "print(open('/proc/self/cmdline').read().split(chr(0))[3:-1])"
    )
    arguments = ["--key", "lamp", "--key=a=b", "--keys", "kept"]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert output.strip() == str(["--key", "****", "--key=***", "--keys", "kept"])


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("", "names no tenant"),
        ("saffron", "Cannot read"),
        ("saffron = 1", "Entry 1"),
        ('["a:b"]\nkeys = []', "Entry 1"),
        ("[a]", "`keys`"),
        ('[a]\nkeys = ["saffron x"]', "without spaces"),
        ('[a]\nkeys = ["sha256:saffron"]', "64 hexadecimal"),
        ("[a]\nkeys = []\nrequests_per_minute = 0", "requests_per_minute"),
        ("[a]\nkeys = []\nadmins = true", "admins"),
        ('[a]\nkeys = ["saffron"]\n[b]\nkeys = ["saffron"]', "a and b share"),
    ],
)
def test_invalid_keys_file_is_rejected_without_quoting_a_key(tmp_path, text, expected_text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError, match=expected_text) as exc_info:
        read_tenants(keys_file=tmp_path / "keys")
    assert "saffron" not in str(exc_info.value)


async def test_revoking_the_last_key_keeps_authentication_enabled(tmp_path):
    (tmp_path / "keys").write_text("[a]\nkeys = []")
    async with run_scripted_gateway(tenants=read_tenants(keys_file=tmp_path / "keys")) as api:
        await api.chat(status=401)
