"""Checking a model, and finding its files in a local directory or on the Hugging Face hub."""

import glob
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvferry.core.errors import StartupError
from kvferry.core.logs import is_json_logging
from kvferry.core.tokenizer_utils import read_json
from kvferry.model_loader.checkpoint_files import INDEX_FILE_NAME, SINGLE_SHARD_FILE_NAME, list_shards
from kvferry.model_loader.multimodal_checkpoint import get_text_config
from kvferry.model_loader.quantization.config import read_quantization_config
from kvferry.models.registry import find_architecture_parser

_CONFIG_PATTERNS = ["config.json", "hf_quant_config.json"]
_METADATA_PATTERNS = [
    *_CONFIG_PATTERNS,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "modules.json",
    "sentence_bert_config.json",
    "*Pooling/config.json",
    "additional_chat_templates/*.jinja",
]


class ModelSource(Struct, frozen=True):
    """Where a model's files come from."""

    name: str  # a repository on the hub, or a local directory
    revision: str | None = None  # a branch, tag or commit of the repository; None is its default branch

    @property
    def is_local(self) -> bool:
        """True also for a path that does not exist."""
        return self.name.startswith(("/", ".", "~")) or Path(self.name).is_dir()


def resolve_model(source: ModelSource) -> ModelSource:
    """Pin `source` to a commit or an absolute path, reading only its configuration.

    Raises `StartupError` if its family or its quantisation format is not supported.
    """
    if source.is_local and source.revision is not None:
        raise StartupError(
            f"--revision applies only to a model on the hub, and {source.name} is a local path."
        )
    directory = _fetch_files(source, _CONFIG_PATTERNS)
    _require_file(source, directory / "config.json")
    raw_config = get_text_config(read_json(directory / "config.json"))
    find_architecture_parser(raw_config)
    read_quantization_config(raw_config, directory)
    if source.is_local:
        _require_file(source, directory / "tokenizer.json")
        return ModelSource(str(directory))
    return ModelSource(source.name, directory.name)  # the hub's cache names a snapshot after its commit


def fetch_model(source: ModelSource, *, weights: bool) -> str:
    """Return the directory of a resolved `source`. Only required files that are not cached are downloaded."""
    directory = _fetch_files(source, _METADATA_PATTERNS)
    for name in ("config.json", "tokenizer.json"):
        _require_file(source, directory / name)
    if weights:
        entry_names = [SINGLE_SHARD_FILE_NAME, INDEX_FILE_NAME]
        is_cached = any((directory / name).exists() for name in entry_names)
        _fetch_files(source, entry_names, show_progress=not is_cached)
        shards = list_shards(directory)
        if missing_names := [glob.escape(shard.name) for shard in shards if not shard.is_file()]:
            _fetch_files(source, missing_names, show_progress=True)
        for shard in shards:
            _require_file(source, shard)
    return str(directory)


def hash_tokenizer(directory: str) -> bytes:
    return sha256(Path(directory, "tokenizer.json").read_bytes()).digest()


def _require_file(source: ModelSource, path: Path) -> None:
    if not path.is_file():
        raise StartupError(f"{source.name} has no {path.name}, so it is not a model that kvferry can serve.")


def _fetch_files(source: ModelSource, patterns: list[str], show_progress: bool = False) -> Path:
    if not source.is_local:
        return _download_files(source, patterns, show_progress)
    directory = Path(source.name).expanduser().resolve()
    if not directory.is_dir():
        raise StartupError(f"Unknown model: {directory} is not a directory.")
    return directory


def _download_files(source: ModelSource, patterns: list[str], show_progress: bool) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class ProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if is_json_logging() or not show_progress:
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    name, revision = source.name, source.revision
    try:
        # Given a commit, huggingface_hub 1.x lists the repository's files even in offline mode.
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=ProgressBar,
                local_files_only=constants.HF_HUB_OFFLINE,
            )
        )
    except errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated. Ask for access on the hub, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"--revision {revision!r} is not a branch, tag or commit of {name}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"Unknown model {name!r}: it is neither a directory nor a model on the Hugging Face hub. "
            "For a private model, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise StartupError(
            f"Cannot download {name!r} at revision {revision or 'main'} from the hub: {error}"
        ) from error
