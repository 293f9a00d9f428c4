"""Loading, listing and using adapters through gateways, with real workers and Redis."""

import asyncio
import json
import random
import shutil

import pytest
from pytest import approx

from kvferry.client import CallError
from kvferry.core.config import LoraConfig
from kvferry.core.errors import StartupError
from kvferry.gateway.auth.tenants import read_tenants
from tests.support.adapters import compute_token_logprobs, save_adapter
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.real_gateway import run_real_gateway, run_real_workers

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = make_random_prompt(random.Random(0), 100)


@pytest.fixture(scope="module")
def saved_adapters(directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return root, {name: save_adapter(directory, root / name, seed=seed) for seed, name in enumerate("abc")}


@pytest.fixture
def root(saved_adapters, tmp_path):
    return shutil.copytree(saved_adapters[0], tmp_path / "adapters")


@pytest.fixture(scope="module")
def expected(saved_adapters, reference):
    replies = {
        name: generate_reference_tokens(model, PROMPT, 6)
        for name, model in (saved_adapters[1] | {"ferry": reference}).items()
    }
    assert len({*map(tuple, replies.values())}) == 4
    return replies


async def generate_tokens(api, model, status=200):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    reply = await api.post("/v1/completions", body | {"return_token_ids": True}, status=status)
    if status == 200:
        assert reply["model"] == model
        return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def list_models(api):
    return [(model["id"], model["parent"]) for model in (await api.get("/v1/models"))["data"]]


async def test_more_adapters_than_slots_are_served_concurrently(directory, root, saved_adapters, expected):
    async with (
        run_real_workers(directory, lora=LoraConfig(max_loras=2, max_cpu_loras=0)) as (info, _),
        run_real_gateway(directory, info, lora_dir=str(root), lora_modules=(("a", str(root / "a")),)) as api,
    ):
        await api.post(LOAD, {"lora_name": "b", "lora_path": "b"})
        await api.grpc.load_adapter("c", str(root / "c"))
        assert await list_models(api) == [("ferry", None), ("a", "ferry"), ("b", "ferry"), ("c", "ferry")]
        assert [(model.id, model.parent or None) for model in await api.grpc.models()] == await list_models(
            api
        )
        assert (await api.get("/v1/models/b"))["parent"] == "ferry"
        for cached in 0, 96:  # The prefix cache is separate for each model.
            replies = await asyncio.gather(*(generate_tokens(api, name) for name in expected))
            assert replies == [(tokens, cached) for tokens in expected.values()]
        [score] = (await api.grpc.score([PROMPT], model="b")).scores
        assert [entry.logprob for entry in score.logprobs] == approx(
            compute_token_logprobs(saved_adapters[1]["b"], PROMPT), abs=2e-3
        )
        assert (await api.grpc.chat("Ahoy", model="c", max_tokens=1)).model == "c"
        assert (await api.chat(model="c", max_tokens=1))["model"] == "c"

        shutil.copytree(root / "c", root / "b", dirs_exist_ok=True)
        await asyncio.gather(generate_tokens(api, "a"), generate_tokens(api, "c"))
        assert await generate_tokens(api, "b") == (expected["b"], 96)  # The loaded weights are unchanged.
        await api.post(LOAD, {"lora_name": "b", "lora_path": "b"}, status=400)
        await api.post(LOAD, {"lora_name": "b", "lora_path": "b", "load_inplace": True})
        assert await generate_tokens(api, "b") == (
            expected["c"],
            96,
        )  # KV blocks are keyed by the adapter's digest.
        await api.grpc.unload_adapter("b")
        await generate_tokens(api, "b", status=404)
        await api.post(UNLOAD, {"lora_name": "b"}, status=404)


async def test_adapter_table_is_consistent_across_gateways_and_restarts(
    directory, root, expected, redis_server
):
    settings = {"lora_dir": str(root), "lora_modules": (("a", str(root / "a")),)}
    cluster = {"roles": ["decode"], "lora": LoraConfig(), "redis_url": redis_server.url}
    async with (
        run_real_workers(directory, **cluster) as (info, _),
        run_real_gateway(directory, info, **settings) as first,
    ):
        async with run_real_gateway(directory, info, **settings) as second:
            await first.post(LOAD, {"lora_name": "b", "lora_path": "b"})
            assert (await generate_tokens(second, "b"))[0] == expected["b"]
            await second.post(UNLOAD, {"lora_name": "a"})
            await generate_tokens(first, "a", status=404)
        async with (
            run_real_workers(directory, **cluster) as (new_info, _),
            run_real_gateway(directory, new_info, **settings) as new_api,
        ):
            assert await list_models(new_api) == [("ferry", None), ("b", "ferry")]
            redis_server.stop()
            assert await generate_tokens(new_api, "b") == (expected["b"], 0)
            await new_api.post(LOAD, {"lora_name": "c", "lora_path": "c"}, status=503)
        redis_server.start()  # Starts with an empty database.
        await first.post(LOAD, {"lora_name": "c", "lora_path": "c"})
        assert [name for name, _ in await list_models(first)] == ["ferry", "b", "c"]


async def test_invalid_or_unauthorized_loads_are_rejected(directory, root, saved_adapters):
    (root / "link").symlink_to(saved_adapters[0] / "a")
    (root / "b/adapter_model.safetensors").unlink()
    (root / "b/adapter_model.safetensors").symlink_to(saved_adapters[0] / "b/adapter_model.safetensors")
    config = json.loads((root / "c/adapter_config.json").read_text())
    (root / "c/adapter_config.json").write_text(json.dumps(config | {"r": 2}))
    keys = {"tenants": read_tenants(["user"], ["admin"]), "key": "admin"}
    async with run_real_workers(directory, ["decode"], LoraConfig()) as (info, _):
        async with run_real_gateway(directory, info, lora_dir=str(root), **keys) as api:
            for name, path, expected_text in [
                *(
                    ("x", path, "inside --lora-dir")
                    for path in ("..", "link", "b", str(saved_adapters[0] / "a"), "\0")
                ),
                ("x", "missing", "adapter_config.json"),
                ("x", "c", "lora_A.weight"),
                ("ferry", "a", "base model"),
                ("x\n", "a", "name"),
            ]:
                reply = await api.post(LOAD, {"lora_name": name, "lora_path": path}, status=400)
                assert expected_text in reply["error"]["message"]
            assert await list_models(api) == [("ferry", None)]
        async with run_real_gateway(directory, info, lora_dir=str(root), **keys | {"key": "user"}) as api:
            await api.post(LOAD, {"lora_name": "a", "lora_path": "a"}, status=403)
            await api.post(UNLOAD, {"lora_name": "a"}, status=403)
            for call in api.grpc.load_adapter("a", "a"), api.grpc.unload_adapter("a"):
                with pytest.raises(CallError, match="admin"):
                    await call
        async with run_real_gateway(directory, info) as api:
            reply = await api.post(LOAD, {"lora_name": "a", "lora_path": str(root / "a")}, status=400)
            assert "--lora-dir" in reply["error"]["message"]
        with pytest.raises(StartupError, match="--lora-modules c: .*rank of 2"):
            async with run_real_gateway(directory, info, lora_modules=(("c", str(root / "c")),)):
                pass
