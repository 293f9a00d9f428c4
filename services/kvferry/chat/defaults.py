"""The request defaults in a checkpoint's generation_config.json."""

import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import read_optional_json

logger = logging.getLogger(__name__)

GENERATION_CONFIG_NAME = "generation_config.json"
MAX_LOGIT_BIAS = 100
SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**63 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
# Keys that change the output in transformers and are not implemented, with the value that disables each.
_UNSUPPORTED_KEYS = {
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_TokenId = Annotated[int, Meta(ge=0)]


class _GenerationConfig(Struct):
    do_sample: bool = True  # as in vLLM, a file without this key leaves sampling on
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: Annotated[int, Meta(gt=0)] | None = None
    stop_strings: str | tuple[str, ...] = ()
    suppress_tokens: list[_TokenId] = []
    bad_words_ids: list[list[_TokenId]] = []
    sequence_bias: list[tuple[list[_TokenId], float]] = []


class GenerationDefaults(Struct, frozen=True):
    """Values for the fields that a request leaves unset."""

    sampling: dict[str, Any]  # keys of `SAMPLING_RANGES`
    max_tokens: int | None
    stop: tuple[str, ...]
    logit_bias: dict[int, float]


def read_generation_defaults(model_directory: Path) -> GenerationDefaults:
    """Raise `StartupError` for an invalid value, and log a warning for a key that is not implemented."""
    settings = {
        k: v for k, v in read_optional_json(model_directory, GENERATION_CONFIG_NAME).items() if v is not None
    }
    try:
        config = msgspec.convert(settings, _GenerationConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{GENERATION_CONFIG_NAME}: {error}") from None
    if ignored_keys := _find_ignored_keys(settings, config):
        logger.warning(
            "%s: these settings are not implemented: %s", GENERATION_CONFIG_NAME, ", ".join(ignored_keys)
        )
    stop = (config.stop_strings,) if isinstance(config.stop_strings, str) else config.stop_strings
    return GenerationDefaults(_get_sampling(config), config.max_new_tokens, stop, _get_logit_bias(config))


def _get_sampling(config: _GenerationConfig) -> dict[str, Any]:
    values = {name: value for name in SAMPLING_RANGES if (value := getattr(config, name)) is not None}
    if not config.do_sample:
        values["temperature"] = 0.0
    for name, value in values.items():
        low, high = SAMPLING_RANGES[name]
        if not low <= value <= high:
            raise StartupError(
                f"{GENERATION_CONFIG_NAME}: {name} must be between {low} and {high}, not {value}"
            )
    return values


def _get_logit_bias(config: _GenerationConfig) -> dict[int, float]:
    banned_sequences = config.bad_words_ids + [[token_id] for token_id in config.suppress_tokens]
    biases = config.sequence_bias + [(token_ids, -MAX_LOGIT_BIAS) for token_ids in banned_sequences]
    return {
        token_ids[0]: float(min(MAX_LOGIT_BIAS, max(-MAX_LOGIT_BIAS, bias)))
        for token_ids, bias in biases
        if len(token_ids) == 1
    }


def _find_ignored_keys(settings: dict[str, Any], config: _GenerationConfig) -> list[str]:
    keys = [key for key, disabled in _UNSUPPORTED_KEYS.items() if settings.get(key, disabled) != disabled]
    if any(len(token_ids) > 1 for token_ids in config.bad_words_ids):
        keys.append("multi-token bad_words_ids")
    if any(len(token_ids) > 1 for token_ids, _ in config.sequence_bias):
        keys.append("multi-token sequence_bias")
    return keys
