"""A checkpoint's pooling configuration for embeddings, in the format of sentence-transformers."""

import json
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec import Struct
from msgspec.structs import replace

from kvferry.chat.request import GenerationRequest, Message
from kvferry.core.errors import RequestError
from kvferry.core.pooling import PoolingOutput, PoolingParams, PoolingType

_CONFIG_NAME = "sentence_bert_config.json"
_LEGACY_POOLING_NAMES = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "weightedmean_tokens": "weightedmean",
}


class PoolerConfig(Struct, frozen=True):
    pooling: PoolingType = "lasttoken"
    normalize: bool = True
    template_kwargs: dict[str, Any] | None = None  # If set, input text is rendered as a user message.

    def build_request(self, shared: GenerationRequest, prompt: str | tuple[int, ...]) -> GenerationRequest:
        request = replace(shared, max_tokens=1, readout=PoolingParams(pooling=self.pooling))
        if self.template_kwargs is None or not isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.messages = (Message(role="user", content=prompt),)
            request.chat_template_kwargs = variables = self.template_kwargs.copy()
            request.add_generation_prompt = bool(variables.pop("add_generation_prompt", False))
        return request

    def to_embedding(
        self, output: PoolingOutput, dimensions: int | None, normalize: bool | None
    ) -> npt.NDArray[np.float32]:
        vector = np.frombuffer(output.values, np.float32)
        if dimensions and dimensions > len(vector):
            raise RequestError(
                f"`dimensions` may be at most {len(vector)} for this model.", param="dimensions"
            )
        vector = vector[:dimensions]
        if self.normalize if normalize is None else normalize:
            return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))
        return vector


class _ModuleEntry(Struct):
    type: str
    path: str = ""


class _TransformerConfig(Struct):
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None

    @property
    def template_kwargs(self) -> dict[str, Any] | None:
        return (
            (self.processing_kwargs or {}).get("chat_template", {})
            if "message" in self.modality_config
            else None
        )


def read_pooler_config(directory: Path) -> PoolerConfig:
    """Read the configuration. The default pools the last token, the only one that attends to all text."""
    if not (directory / "modules.json").exists():
        return PoolerConfig()
    modules = _read_json(directory, "modules.json", list[_ModuleEntry])
    module_types = [module.type.rpartition(".")[2] for module in modules]
    if module_types not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _make_unsupported_error(
            f"modules.json lists {', '.join(module_types)}; only Pooling and Normalize may follow the model"
        )
    name = str(Path(modules[1].path, "config.json"))
    config = _read_json(directory, name, dict[str, Any])
    flags = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    modes = config.get("pooling_mode") or [_LEGACY_POOLING_NAMES.get(flag, flag) for flag in flags]
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or modes[0] not in get_args(PoolingType):
        raise _make_unsupported_error(
            f"{name} must choose one of {', '.join(get_args(PoolingType))}, not {modes}"
        )
    transformer = (
        _read_json(directory, _CONFIG_NAME, _TransformerConfig)
        if (directory / _CONFIG_NAME).exists()
        else _TransformerConfig()
    )
    return PoolerConfig(modes[0], "Normalize" in module_types, transformer.template_kwargs)


def _read_json[T](directory: Path, name: str, result_type: type[T]) -> T:
    try:
        return msgspec.convert(json.loads((directory / name).read_bytes()), result_type)
    except OSError as error:
        raise _make_unsupported_error(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise _make_unsupported_error(f"cannot read {name}: {error}") from None


def _make_unsupported_error(reason: str) -> RequestError:
    return RequestError(
        f"This model is not supported for embeddings: {reason}.", code="unsupported_model", param="model"
    )
