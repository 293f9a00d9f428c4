"""Checking, pinning and downloading a model, against a mock hub on loopback."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import huggingface_hub.constants
import pytest
from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.cluster.control_client import match_supervisor_revision
from kvferry.cluster.control_server import ControlEndpoint, ControlServer
from kvferry.cluster.hub import ModelSource, fetch_model, resolve_model
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import StartupError
from kvferry.models.registry import MODEL_REGISTRY, find_architecture_parser
from tests.support.mock_hub import REPOSITORY, run_mock_hub

SOURCE = ModelSource(REPOSITORY)
CONFIG = {"architectures": ["Qwen3ForCausalLM"]}
METADATA = {"config.json": CONFIG, "tokenizer.json": {}}
FILES = METADATA | {"model.safetensors": b"weights"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with run_mock_hub() as hub:
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub


def download_model(source=SOURCE):
    return Path(fetch_model(resolve_model(source), weights=True))


def build_index(*names):
    return {INDEX: {"weight_map": {f"tensor.{index}": name for index, name in enumerate(names)}}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"architectures": ["GPT2LMHeadModel"]}}, "GPT2LMHeadModel.* is not supported"),
        ({"config.json": {"model_type": "llama"}}, "architectures"),
        ({"config.json": b"{"}, "not valid JSON"),
        (
            {"config.json": CONFIG | {"quantization_config": {"quant_method": "awq"}}},
            "'awq' is not supported",
        ),
        (
            {"config.json": CONFIG | {"text_config": {"quantization_config": {"quant_method": "gptq"}}}},
            "gptq",
        ),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config_alone(hub, tmp_path, files, message):
    for name, content in hub.files_by_commit[hub.push_commit(FILES | files)].items():
        (tmp_path / name).write_bytes(content)
    for source in SOURCE, ModelSource(str(tmp_path)):
        with pytest.raises(StartupError, match=message):
            resolve_model(source)
    assert set(hub.downloads) == {"config.json", *files}


def test_serve_refuses_an_unsupported_model_without_importing_torch_or_ray(hub, tmp_path):
    hub.push_commit(FILES | {"config.json": CONFIG | {"quantization_config": {"quant_method": "awq"}}}, "v2")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "kvferry.cli",
        "serve",
        REPOSITORY,
        "--revision",
        "v2",
    ]
    command += ["--port", "0", "--grpc-port", "0", "--data-dir", tmp_path / "data"]
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "Error: config.json: quant_method = 'awq'" in result.stderr
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules and modules.isdisjoint({"torch", "ray"})
    assert hub.downloads == ["config.json"] and "Started" not in result.stderr


def test_every_registered_family_has_a_reader():
    for name in [*MODEL_REGISTRY, "Qwen3Model", "Gemma3TextModel"]:
        assert callable(resolve_name(find_architecture_parser({"architectures": [name]})))


def test_only_the_shards_that_the_index_names_are_downloaded(hub):
    shards = {"layers-0.safetensors": b"0", "outside[1].safetensors": b"1"}
    quantization = {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}
    expected = METADATA | quantization | shards | build_index(*shards)
    hub.push_commit(
        expected | {"model-old.safetensors": b"2", "outside1.safetensors": b"3", "model.py": b"4"}
    )
    assert sorted(os.listdir(download_model())) == sorted(hub.downloads) == sorted(expected)


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "sub/a.safetensors", "..", "", "a\0"])
def test_a_shard_outside_the_snapshot_is_refused(hub, name):
    hub.push_commit(METADATA | build_index("b.safetensors", name) | {"b.safetensors": b"0"})
    with pytest.raises(StartupError, match="which is not a file of the model"):
        download_model()
    assert set(hub.downloads) == {*METADATA, INDEX}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (METADATA | build_index("*"), r"has no \*"),
        (METADATA | {"pytorch_model.bin": b"0"}, "has neither model.safetensors"),
        ({"config.json": CONFIG, "model.safetensors": b"0"}, "has no tokenizer.json"),
    ],
)
def test_a_missing_file_is_named(hub, files, message):
    hub.push_commit(files)
    with pytest.raises(StartupError, match=message):
        download_model()
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_resolved_model_stays_at_its_commit_when_the_branch_moves(hub):
    first_commit = hub.push_commit(FILES)
    source = resolve_model(SOURCE)
    second_commit = hub.push_commit(FILES | {"model.safetensors": b"newer"})
    assert source == ModelSource(REPOSITORY, first_commit)
    assert Path(fetch_model(source, weights=True), "model.safetensors").read_bytes() == b"weights"
    assert download_model().name == second_commit


def test_revision_selects_a_branch_or_a_commit(hub, tmp_path):
    hub.push_commit(FILES)
    commit = hub.push_commit(FILES | {"tokenizer.json": {"version": 2}}, branch="v2")
    for revision in "v2", commit:
        directory = download_model(ModelSource(REPOSITORY, revision))
        assert json.loads((directory / "tokenizer.json").read_text()) == {"version": 2}
    for source in ModelSource(REPOSITORY, "v3"), ModelSource(str(tmp_path), "v2"):
        with pytest.raises(StartupError, match="--revision"):
            resolve_model(source)


@pytest.mark.parametrize("is_offline_mode", [False, True])
def test_a_cached_model_needs_no_network(hub, monkeypatch, is_offline_mode):
    hub.push_commit(METADATA | build_index("layers-0.safetensors") | {"layers-0.safetensors": b"0"})
    directory = download_model()
    hub.stop()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline_mode)
    assert download_model() == directory
    with pytest.raises(StartupError, match="Cannot download 'example/other'"):
        resolve_model(ModelSource("example/other"))


async def test_a_joining_gateway_takes_the_commit_of_the_supervisor():
    supervisor_source, secret = ModelSource(REPOSITORY, "a" * 40), b"0123456789abcdef"
    control = ControlServer(b"", supervisor_source)
    rendezvous = ControlEndpoint(await control.listen(("127.0.0.1", 0), secret), secret, None)
    control.publish_membership(ClusterInfo(run_id="run", secret=secret, workers=()))
    assert await match_supervisor_revision(rendezvous, ModelSource(REPOSITORY, "b" * 40)) == supervisor_source
    assert await match_supervisor_revision(rendezvous, ModelSource("/model")) == ModelSource("/model")


def test_version_prints_the_installed_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, version("kvferry") + "\n")
