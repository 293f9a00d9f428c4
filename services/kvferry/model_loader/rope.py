"""Rotary position embedding (RoPE): its scaling methods, and the table that the kernels read."""

import math
from typing import Any

import torch
from msgspec import Struct

from kvferry.model_loader.hf_config import (
    JsonObject,
    PositiveFloat,
    PositiveInt,
    parse_config_value,
    require_supported_values,
)


class RopeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Unscaled RoPE. A scaling method lowers some frequencies by overriding `compute_inv_freq`."""

    rope_theta: PositiveFloat

    def get_max_model_len(self, max_position_embeddings: int) -> int:
        return max_position_embeddings

    def get_attention_factor(self) -> float:
        return 1.0

    def get_softmax_scale_factor(self) -> float:
        """Return the factor on MLA's softmax scale, which also covers the channels that are not rotated."""
        return 1.0

    def compute_inv_freq(self, head_dim: int) -> torch.Tensor:
        """Return the frequency of each channel pair, in radians per position."""
        return 1.0 / torch.pow(self.rope_theta, torch.arange(0, head_dim, 2).float() / head_dim)

    def fill_cos_sin_table(self, table: torch.Tensor) -> None:
        """Write [position, cos | sin], rounding the angles to float32 as training did."""
        positions = torch.arange(len(table), dtype=torch.float32, device=table.device)
        angles = torch.outer(positions, self.compute_inv_freq(table.shape[1]).to(table.device))
        torch.cat([angles.cos(), angles.sin()], dim=1, out=table).mul_(self.get_attention_factor())


class LinearRopeConfig(RopeConfig, frozen=True, kw_only=True):
    factor: PositiveFloat

    def compute_inv_freq(self, head_dim: int) -> torch.Tensor:
        return super().compute_inv_freq(head_dim) / self.factor


class Llama3RopeConfig(RopeConfig, frozen=True, kw_only=True):
    """Lowers the frequencies that complete few rotations within the original context length."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    def compute_inv_freq(self, head_dim: int) -> torch.Tensor:
        inv_freq = super().compute_inv_freq(head_dim)
        num_rotations = inv_freq * self.original_max_position_embeddings / math.tau
        unscaled_fraction = (num_rotations - self.low_freq_factor) / (
            self.high_freq_factor - self.low_freq_factor
        )
        return torch.lerp(inv_freq / self.factor, inv_freq, unscaled_fraction.clamp(0, 1))


class YarnRopeConfig(RopeConfig, frozen=True, kw_only=True):
    """Lowers frequencies along a ramp over the channel index, and scales attention to compensate."""

    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def get_max_model_len(self, max_position_embeddings: int) -> int:
        return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def get_attention_factor(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._get_mscale(self.mscale) / self._get_mscale(self.mscale_all_dim)
        return self._get_mscale(1)

    def get_softmax_scale_factor(self) -> float:
        return self._get_mscale(self.mscale_all_dim) ** 2

    def _get_mscale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    def compute_inv_freq(self, head_dim: int) -> torch.Tensor:
        def find_pair_index(num_rotations: float) -> float:
            positions_per_radian = self.original_max_position_embeddings / (num_rotations * math.tau)
            return head_dim / 2 * math.log(positions_per_radian, self.rope_theta)

        first, last = find_pair_index(self.beta_fast), find_pair_index(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        scaled_fraction = (torch.arange(head_dim // 2) - first) / (last - first or 0.001)
        inv_freq = super().compute_inv_freq(head_dim)
        return torch.lerp(inv_freq, inv_freq / self.factor, scaled_fraction.clamp(0, 1))


ROPE_TYPES: dict[str, type[RopeConfig]] = {
    "default": RopeConfig,
    "linear": LinearRopeConfig,
    "llama3": Llama3RopeConfig,
    "yarn": YarnRopeConfig,
}


def get_rope_parameters(raw: JsonObject) -> tuple[str, dict[str, Any]]:
    """Return the config key that sets the RoPE scaling, and its value.

    Model cards tell users to add `rope_scaling`. It overrides `rope_parameters`, except for the base.
    """
    scaling, parameters = (
        {
            k: v
            for k, v in parse_config_value(raw.get(key) or {}, dict, f"config.json: {key}").items()
            if v is not None
        }
        for key in ("rope_scaling", "rope_parameters")
    )
    if not scaling:
        return "rope_parameters", parameters
    base = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    return "rope_scaling", base | scaling


def parse_rope_config(raw: JsonObject) -> RopeConfig:
    """Parse `rope_theta` with `rope_scaling`, or the newer `rope_parameters`, which contains both."""
    key, settings = get_rope_parameters(raw)
    name = settings.pop("rope_type", settings.pop("type", "default"))
    rotary_factor = settings.pop("partial_rotary_factor", raw.get("partial_rotary_factor"))
    require_supported_values(
        {"rope_type": name, "partial_rotary_factor": rotary_factor},
        rope_type=tuple(ROPE_TYPES),
        partial_rotary_factor=(1,),
    )
    settings.setdefault("rope_theta", raw.get("rope_theta", 10_000))
    if "original_max_position_embeddings" in ROPE_TYPES[name].__struct_fields__:
        original_max_len = raw.get("original_max_position_embeddings", raw.get("max_position_embeddings"))
        settings.setdefault("original_max_position_embeddings", original_max_len)
    return parse_config_value(settings, ROPE_TYPES[name], f"config.json: {key}")
