"""Lists the weight files of a model directory. This module does not import torch."""

from pathlib import Path

from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import read_json
from kvferry.model_loader.hf_config import parse_config_value

SINGLE_SHARD_FILE_NAME = "model.safetensors"
INDEX_FILE_NAME = "model.safetensors.index.json"


def list_shards(directory: Path) -> list[Path]:
    """Return the weight files, all directly inside `directory`. Indexed files need not exist yet."""
    if (directory / SINGLE_SHARD_FILE_NAME).exists():
        return [directory / SINGLE_SHARD_FILE_NAME]
    if not (directory / INDEX_FILE_NAME).exists():
        raise StartupError(
            f"{directory} has neither {SINGLE_SHARD_FILE_NAME} nor {INDEX_FILE_NAME}; "
            "to serve random weights, pass --load-format dummy"
        )
    weight_map = parse_config_value(
        read_json(directory / INDEX_FILE_NAME).get("weight_map"),
        dict[str, str],
        f"{INDEX_FILE_NAME}: weight_map",
    )
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).name != name or name in ("", "..") or "\0" in name:
            raise StartupError(
                f"{INDEX_FILE_NAME} names {name!r}, which is not a file of the model's directory"
            )
    return [directory / name for name in names]
