"""Flags for the model, the KV cache, batching and LoRA."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvferry.cli.flags.groups import check_finite, check_positive, make_option_factory
from kvferry.core.config import BatchConfig, CacheConfig, KvCacheDtype, LoraConfig, ModelConfig, OffloadConfig

_model_option, _engine_option, _lora_option = map(
    make_option_factory, ("Model", "Memory and batching", "LoRA")
)
_CACHE_DEFAULTS, _BATCH_DEFAULTS, _LORA_DEFAULTS = CacheConfig(), BatchConfig(), LoraConfig()


@dataclass
class EngineFlags:
    revision: Annotated[str | None, _model_option("Branch, tag or commit of a hub model.")] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _model_option("Data type of weights and activations."),
    ] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], _model_option("`dummy` gives random weights.")] = "auto"
    quantization: Annotated[Literal["fp8"] | None, _model_option("Quantize the weights while loading.")] = (
        None
    )
    max_model_len: Annotated[
        int | None,
        _model_option("Maximum prompt plus output tokens.", min=2, show_default="the model's, or what fits"),
    ] = None
    kv_cache_dtype: Annotated[KvCacheDtype, _engine_option("Data type of the KV cache.")] = "auto"
    kv_cache_gb: Annotated[
        float | None,
        _engine_option("KV cache GiB per device.", callback=check_positive, show_default="from free memory"),
    ] = None
    host_cache_gb: Annotated[
        float | None,
        _engine_option(
            "Host tier GiB per node; 0 disables it.",
            callback=check_finite,
            show_default="a quarter of free memory",
        ),
    ] = None
    disk_cache_gb: Annotated[
        float, _engine_option("Disk tier GiB per node, under --data-dir.", callback=check_finite)
    ] = 0
    gpu_memory_utilization: Annotated[
        float, _engine_option("Fraction of each GPU's memory to use.", max=1, callback=check_positive)
    ] = _CACHE_DEFAULTS.gpu_memory_utilization
    block_size: Annotated[
        int | None, _engine_option("Tokens per KV block.", min=1, show_default="64 on a GPU, else 16")
    ] = _CACHE_DEFAULTS.block_size
    max_num_seqs: Annotated[int, _engine_option("Maximum sequences per step.", min=1)] = (
        _BATCH_DEFAULTS.max_num_seqs
    )
    max_num_batched_tokens: Annotated[
        int | None,
        _engine_option("Maximum tokens per step (chunked prefill).", min=1, show_default="by device"),
    ] = None
    speculative_method: Annotated[
        Literal["ngram", "mtp"],
        _engine_option("Speculative decoding method; `mtp` adds the model's MTP layer to `ngram`."),
    ] = "ngram"
    num_speculative_tokens: Annotated[
        int, _engine_option("Maximum draft tokens per sequence and step; 0 disables them.", min=0)
    ] = _BATCH_DEFAULTS.num_speculative_tokens

    def to_model_config(self, lora: LoraConfig | None, expert_parallel: bool) -> ModelConfig:
        return ModelConfig(
            path="",
            dtype=self.dtype,
            speculative_method=self.speculative_method,
            load_format=self.load_format,
            quantization=self.quantization,
            lora=lora,
            expert_parallel=expert_parallel,
        )

    def to_cache_config(self, lease_s: float) -> CacheConfig:
        return CacheConfig(
            block_size=self.block_size,
            kv_cache_dtype=self.kv_cache_dtype,
            max_model_len=self.max_model_len,
            gpu_memory_utilization=self.gpu_memory_utilization,
            kv_cache_gb=self.kv_cache_gb,
            lease_s=lease_s,
        )

    def to_batch_config(self, profile_kernels: bool) -> BatchConfig:
        return BatchConfig(
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            num_speculative_tokens=self.num_speculative_tokens,
            profile_kernels=profile_kernels,
        )

    def to_offload_config(self, data_dir: Path) -> OffloadConfig:
        return OffloadConfig(
            host_cache_gb=self.host_cache_gb, disk_cache_gb=self.disk_cache_gb, disk_path=str(data_dir / "kv")
        )


@dataclass
class LoraFlags:
    enable_lora: Annotated[
        bool,
        _lora_option("Reserve adapter slots. Implied by --lora-dir and --lora-modules.", "--enable-lora"),
    ] = False
    lora_dir: Annotated[
        Path | None,
        _lora_option(
            "Directory from which admins may load adapters.", exists=True, file_okay=False, resolve_path=True
        ),
    ] = None
    lora_modules: Annotated[
        list[str] | None, _lora_option("Load NAME=DIRECTORY at start-up. Repeatable.")
    ] = None
    max_loras: Annotated[int, _lora_option("Maximum adapters per step.", min=1, max=256)] = (
        _LORA_DEFAULTS.max_loras
    )
    max_lora_rank: Annotated[int, _lora_option("Maximum LoRA rank.", min=1, max=256)] = (
        _LORA_DEFAULTS.max_lora_rank
    )
    max_cpu_loras: Annotated[int, _lora_option("Adapters cached in each worker's host memory.", min=0)] = (
        _LORA_DEFAULTS.max_cpu_loras
    )

    def to_config(self) -> LoraConfig | None:
        if not (self.enable_lora or self.lora_dir or self.lora_modules):
            return None
        return LoraConfig(
            max_loras=self.max_loras, max_lora_rank=self.max_lora_rank, max_cpu_loras=self.max_cpu_loras
        )

    def parse_modules(self) -> tuple[tuple[str, str], ...]:
        """Return the name and absolute directory of each `--lora-modules` value."""
        modules: dict[str, str] = {}
        for value in self.lora_modules or ():
            name, _, path = value.partition("=")
            directory = Path(path).expanduser()
            if not (name and path and directory.is_dir()):
                raise typer.BadParameter(
                    f"{value!r} is not NAME=DIRECTORY, or there is no such directory.",
                    param_hint="--lora-modules",
                )
            if name in modules:
                raise typer.BadParameter(f"two adapters are named {name!r}.", param_hint="--lora-modules")
            modules[name] = str(directory.resolve())
        return tuple(modules.items())
