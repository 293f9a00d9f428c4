"""Reads, identifies and validates LoRA adapters in PEFT's format."""

import json
import re
import stat
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry.core.errors import RequestError

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MAX_FILE_BYTES = {ADAPTER_CONFIG_FILE: 1 << 20, ADAPTER_WEIGHTS_FILE: 4 << 30}

# The keys of PEFT's `LoraConfig` that change inference in an unsupported way, with their accepted values.
# Other keys only affect training, or select modules, which the tensor names also do. Keys that PEFT does
# not define are ignored, as PEFT ignores them. A tensor other than `lora_A` or `lora_B` is always refused.
_DISABLED: tuple[object, ...] = (False, [], {})
RESTRICTED_KEYS: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    # The other initializations also modify the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora", "mica"),
    "alora_invocation_tokens": _DISABLED,
    "arrow_config": _DISABLED,
    "kasa_config": _DISABLED,
    "layer_replication": _DISABLED,
    "lora_bias": _DISABLED,
    "modules_to_save": _DISABLED,
    "monteclora_config": _DISABLED,
    "target_parameters": _DISABLED,
    "trainable_token_indices": _DISABLED,
    "use_bdlora": _DISABLED,
    "use_dora": _DISABLED,
    "use_qalora": _DISABLED,
    "velora_config": _DISABLED,
}


class LoraRequest(Struct, frozen=True):
    """Identifies a request's adapter. A worker loads the first of `directories` that matches `digest`."""

    digest: bytes
    directories: tuple[str, ...]


class LoraAdapterError(RequestError, ValueError):
    """An adapter cannot be loaded."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="invalid_adapter", param="lora_path")


class PeftConfig(Struct, frozen=True):
    r: Annotated[int, Meta(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, Meta(gt=0)]] = {}
    alpha_pattern: dict[str, float] = {}

    def get_rank(self, module: str) -> int:
        return int(_match_pattern(self.rank_pattern, module, self.r))

    def get_scaling(self, module: str) -> float:
        rank = self.get_rank(module)
        return float(
            _match_pattern(self.alpha_pattern, module, self.lora_alpha)
            / rank ** (0.5 if self.use_rslora else 1)
        )


class LoraAdapterFiles(Struct, frozen=True):
    """Holds an adapter's file contents, read once so that the hashed bytes are the loaded bytes."""

    config: bytes
    weights: bytes

    @classmethod
    def from_directory(cls, directory: Path) -> "LoraAdapterFiles":
        return cls(
            _read_adapter_file(directory / ADAPTER_CONFIG_FILE),
            _read_adapter_file(directory / ADAPTER_WEIGHTS_FILE),
        )

    def compute_digest(self) -> bytes:
        return sha256(sha256(self.config).digest() + sha256(self.weights).digest()).digest()

    def parse_config(self) -> PeftConfig:
        try:
            raw = msgspec.convert(json.loads(self.config), dict[str, Any])
            raw = {key: value for key, value in raw.items() if value is not None}
            settings = msgspec.convert(raw, PeftConfig)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise LoraAdapterError(f"Cannot read {ADAPTER_CONFIG_FILE}: {error}") from None
        for key, accepted_values in RESTRICTED_KEYS.items():
            if key in raw and raw[key] not in accepted_values:
                raise LoraAdapterError(f"{ADAPTER_CONFIG_FILE}: {key} = {raw[key]!r:.100} is not supported.")
        return settings


def _read_adapter_file(path: Path) -> bytes:
    try:
        file_stat, max_bytes = path.stat(), MAX_FILE_BYTES[path.name]
        if not stat.S_ISREG(file_stat.st_mode) or file_stat.st_size > max_bytes:
            raise LoraAdapterError(f"{path.name} must be a file of at most {max_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        is_pickled = path.name == ADAPTER_WEIGHTS_FILE and path.with_suffix(".bin").exists()
        hint = " adapter_model.bin is a pickle, which is never read." if is_pickled else ""
        raise LoraAdapterError(f"Cannot read {path.name}: {error.strerror}.{hint}") from None


def _match_pattern(patterns: dict[str, int] | dict[str, float], module: str, default: float) -> float:
    """Return the value of the first pattern that matches a dotted suffix of `module`, as PEFT does."""
    try:
        return next(
            (v for key, v in patterns.items() if re.fullmatch(rf"(?:.*\.)?(?:{key})", module)), default
        )
    except re.error as error:
        raise LoraAdapterError(
            f"{ADAPTER_CONFIG_FILE}: rank_pattern or alpha_pattern has a bad expression: {error}"
        ) from None
