"""Determines whether an engine's KV can be rotated to other positions."""

import torch

from kvferry.executor.model_runner import ModelRunner
from kvferry.models.interfaces import SupportsKeyRotation

_UNQUANTIZED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def get_rope_table(runner: ModelRunner) -> torch.Tensor | None:
    """Return the [position, cos | sin] table that all layers share, or None if there is none."""
    return runner.model.get_shared_rope_table() if isinstance(runner.model, SupportsKeyRotation) else None


def get_unsupported_reason(runner: ModelRunner) -> str | None:
    """Return the reason why `runner` cannot reuse segments, or None if it can."""
    layout = runner.layout
    if runner.spec.config.ranks > 1:
        return "the model is split over several devices"
    if not layout.is_uniform_full_attention or runner.model.draft_model is not None:
        return "this model keeps state other than one key and value for each token and layer"
    if layout.dtype not in _UNQUANTIZED_DTYPES:
        return "the KV cache is quantized (--kv-cache-dtype)"
    table = get_rope_table(runner)
    if table is None or table.shape[1] != runner.kv_caches[0].shape[-1]:
        return "this model's layers do not apply one rotary embedding to their whole keys"
    return None
