"""The safetensors files of a model directory."""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from kvferry.core.errors import StartupError
from kvferry.model_loader.checkpoint_files import list_shards
from kvferry.model_loader.multimodal_checkpoint import to_text_model_name

EMBEDDING_WEIGHT, HEAD_WEIGHT = "model.embed_tokens.weight", "lm_head.weight"
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
Shape = tuple[int, ...]


class Checkpoint:
    """The memory-mapped tensors of a model directory, by name."""

    def __init__(self, directory: Path) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._file_signatures: dict[Path, tuple[int, ...] | None] = {}
        for path in list_shards(directory):
            self._file_signatures[path] = _get_file_signature(path)
            try:
                with safe_open(path, "pt") as file:
                    shard = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            for name, tensor in sorted(shard.items()):
                if self.tensors.setdefault(to_text_model_name(name), tensor) is not tensor:
                    raise StartupError(
                        f"tensor {name} is in more than one file of {directory}, or has two names"
                    )

    def validate_tensor(
        self, name: str, *shapes: Shape, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    ) -> None:
        """Raise `StartupError` unless tensor `name` exists and matches one of `shapes` and of `dtypes`."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise StartupError(f"the checkpoint lacks tensor {name}")
        if tensor.dtype not in dtypes:
            expected = "a 16- or 32-bit float" if dtypes == FLOAT_DTYPES else dtypes[0]
            raise StartupError(f"tensor {name} is {tensor.dtype}, but should be {expected}")
        if tensor.shape not in shapes:
            raise StartupError(
                f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}"
            )

    def has_distinct_head(self) -> bool:
        """Return whether both the LM head and the token embeddings are stored, and differ."""
        head, embeddings = self.tensors.get(HEAD_WEIGHT), self.tensors.get(EMBEDDING_WEIGHT)
        if head is None or embeddings is None:
            return False
        return head.dtype != embeddings.dtype or not torch.equal(head, embeddings)

    def verify_files_unchanged(self) -> None:
        for path, signature in self._file_signatures.items():
            if _get_file_signature(path) != signature:
                raise StartupError(f"{path} changed while it was being loaded")

    def hash_tensor(self, name: str) -> bytes:
        tensor = self.tensors[name]
        digest = hashlib.sha256(f"{name} {tensor.dtype} ".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.digest()


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
