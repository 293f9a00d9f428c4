"""Checkpoints that were saved for embeddings, without an output head."""

from pathlib import Path

from kvferry.core.config import ModelConfig
from kvferry.model_loader.checkpoint import Checkpoint
from kvferry.model_loader.hf_config import JsonObject, derive_causal_names, parse_config_value


def to_causal_lm_config(raw: JsonObject, config: ModelConfig) -> tuple[JsonObject, bool]:
    """Return the config of a causal LM with the same layers, and whether it has a trained LM head.

    The token embeddings substitute for a missing head, which costs no memory.
    """
    directory = Path(config.path)
    names = parse_config_value(raw.get("architectures"), list[str], "config.json: architectures")
    if not derive_causal_names(names) and not (directory / "modules.json").exists():
        return raw, True
    if config.load_format == "dummy" or "lm_head.weight" in Checkpoint(directory).tensors:
        return raw, True
    return {**raw, "tie_word_embeddings": True}, bool(raw.get("tie_word_embeddings"))
