"""Extracts the text model from a checkpoint that also contains a vision tower."""

from kvferry.model_loader.hf_config import JsonObject, parse_config_value

_OUTER_KEYS = ("architectures", "quantization_config", "tie_word_embeddings", "dtype", "torch_dtype")
_PREFIX_MAPPING = {"model.language_model.": "model.", "language_model.": ""}
# A model that was saved without an LM head has no `model.` prefix.
_PREFIX_MAPPING |= {prefix: f"model.{prefix}" for prefix in ("embed_tokens.", "layers.", "norm.")}


def get_text_config(raw: JsonObject) -> JsonObject:
    if raw.get("text_config") is None:
        return raw
    text_config = parse_config_value(raw["text_config"], dict, "config.json: text_config")
    return text_config | {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}


def to_text_model_name(name: str) -> str:
    """Return the name that a tensor or module has in a text-only causal LM."""
    for prefix, text_prefix in _PREFIX_MAPPING.items():
        if name.startswith(prefix):
            return text_prefix + name.removeprefix(prefix)
    return name
