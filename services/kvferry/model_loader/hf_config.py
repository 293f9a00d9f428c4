"""Parsing and validation of config.json. This module does not import torch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from kvferry.core.errors import StartupError

JsonObject = Mapping[str, Any]
PositiveInt = Annotated[int, Meta(gt=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
FULL_ATTENTION = "full_attention"


def parse_config_value[T](raw: object, value_type: type[T], error_prefix: str = "config.json") -> T:
    try:
        return msgspec.convert(raw, value_type)
    except msgspec.ValidationError as error:
        raise StartupError(f"{error_prefix}: {error}") from None


def require_supported_values(raw: JsonObject, **supported: tuple[object, ...]) -> None:
    """Raise `StartupError` if `raw` sets a key of `supported` to a value that is not listed for it."""
    for key, values in supported.items():
        if raw.get(key) is not None and raw[key] not in values:
            hint = f" (supported: {', '.join(map(repr, values))})" if values else ""
            raise StartupError(f"config.json: {key} = {raw[key]!r} is not supported{hint}")


class DecoderConfig(Struct, frozen=True, kw_only=True):
    """The keys that dense decoders share, under their names in config.json."""

    LAYER_TYPES: ClassVar[set[str]] = {FULL_ATTENTION}

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim = {self.head_size} is not a positive even number")
        if unsupported := set(self.layer_types or ()) - self.LAYER_TYPES:
            raise ValueError(f"layer_types has {min(unsupported)!r}, which is not supported")

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def parse_decoder_config(raw: JsonObject) -> DecoderConfig:
    require_supported_values(
        raw,
        hidden_act=("silu", "swish"),
        use_sliding_window=(False,),
        rope_interleaved=(False,),
        is_causal=(True,),
        dual_chunk_attention_config=(),
        per_layer_config=({},),
    )
    return parse_config_value(raw, DecoderConfig)


def parse_layer_types(raw: JsonObject, other_type: str, period: object) -> list[str]:
    """Return `layer_types`. The default is `other_type`, with full attention every `period` layers."""
    num_layers: int = parse_config_value(
        raw.get("num_hidden_layers"), PositiveInt, "config.json: num_hidden_layers"
    )
    if raw.get("layer_types") is None:
        interval: int = parse_config_value(
            period, PositiveInt, "config.json: the interval between full-attention layers"
        )
        return [other_type if (index + 1) % interval else FULL_ATTENTION for index in range(num_layers)]
    layer_types = parse_config_value(raw["layer_types"], list[str], "config.json: layer_types")
    if len(layer_types) != num_layers:
        raise StartupError(f"config.json: layer_types has {len(layer_types)} entries for {num_layers} layers")
    return layer_types


def derive_causal_names(names: list[str]) -> list[str]:
    """Return the causal LM name for each architecture in `names` without an LM head, such as `Qwen3Model`."""
    stems = [name.removesuffix("Model").removesuffix("Text") for name in names if name.endswith("Model")]
    return [f"{stem}ForCausalLM" for stem in stems]
