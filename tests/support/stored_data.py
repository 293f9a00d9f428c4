"""Helpers for tests of stored conversations and responses."""

import asyncio
import json
import time
from pathlib import Path

RED_KEY = {"x-api-key": "red"}  # the tenant of the samples


def read_sample(format_version):
    """Return the Redis commands that store a release's records. Never regenerate a sample file."""
    sample_path = Path(__file__).parents[1] / f"gateway/format-{format_version}.jsonl"
    return [json.loads(line) for line in sample_path.read_bytes().splitlines()]


def run_commands(client, commands):
    for command in commands:
        client.execute_command(*(json.dumps(part) if isinstance(part, dict) else part for part in command))


def make_items(*texts):
    return {"items": [{"role": "user", "content": text} for text in texts]}


async def create_conversation(api, *texts, **options):
    """Return the path of its items."""
    conversation = await api.post("/v1/conversations", make_items(*texts), **options)
    return f"/v1/conversations/{conversation['id']}/items"


async def list_all_items(api, items_path, order="asc", limit=100, **options):
    items, page = [], {"has_more": True}
    while page["has_more"]:
        query = {"order": order, "limit": limit, "after": page.get("last_id", "")}
        page = await api.get(items_path, params=query, **options)
        items += page["data"]
        assert len({item["id"] for item in items}) == len(items)
    return items


async def list_texts(api, items_path):
    return [item["content"][0]["text"] for item in await list_all_items(api, items_path)]


async def get_status(api, method, path, body=None):
    async with api.http.request(method, path, json=body) as response:
        return response.status


async def wait_for_status(api, expected_status, method, path, body=None):
    deadline = time.monotonic() + 30
    while (status := await get_status(api, method, path, body)) != expected_status:
        assert time.monotonic() < deadline, f"{method} {path} still returns {status}"
        await asyncio.sleep(0.05)
