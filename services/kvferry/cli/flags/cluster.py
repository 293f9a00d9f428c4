"""Flags for worker counts, placement and autoscaling."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli.flags.groups import check_positive, make_option_factory
from kvferry.cluster.config import AutoscalerConfig, NodeGroups
from kvferry.core.config import CacheConfig, PrefillPlacement

_MAX_TP_SIZE = 128
_cluster_option, _CACHE_DEFAULTS = make_option_factory("Cluster"), CacheConfig()
_autoscaler_option, _AUTOSCALER_DEFAULTS = make_option_factory("Autoscaling"), AutoscalerConfig()


@dataclass
class ClusterFlags:
    prefill: Annotated[int, _cluster_option("Number of prefill workers.", min=0)] = 1
    decode: Annotated[int, _cluster_option("Number of decode workers.", min=1)] = 1
    tensor_parallel_size: Annotated[
        int,
        _cluster_option(
            "Tensor-parallel ranks per worker.",
            "--tensor-parallel-size",
            "-tp",
            min=1,
            max=_MAX_TP_SIZE,
        ),
    ] = 1
    prefill_tensor_parallel_size: Annotated[
        int | None, _cluster_option("Override -tp for prefill workers.", min=1, max=_MAX_TP_SIZE)
    ] = None
    decode_tensor_parallel_size: Annotated[
        int | None, _cluster_option("Override -tp for decode workers.", min=1, max=_MAX_TP_SIZE)
    ] = None
    enable_expert_parallel: Annotated[
        bool,
        _cluster_option(
            "Assign whole experts to ranks instead of sharding each.", "--enable-expert-parallel"
        ),
    ] = False
    prefill_at: Annotated[PrefillPlacement, _cluster_option("Disaggregated prefill policy.")] = "auto"
    worker_timeout: Annotated[
        int,
        _cluster_option("Seconds before an unresponsive worker is restarted.", min=2, max=86400),
    ] = 30
    kv_lease: Annotated[
        float,
        _cluster_option("Idle timeout of a KV handoff, in seconds.", callback=check_positive),
    ] = _CACHE_DEFAULTS.lease_s
    ray_address: Annotated[str | None, _cluster_option("Join this Ray cluster instead of starting one.")] = (
        None
    )
    node_groups: Annotated[
        NodeGroups | None,
        _cluster_option("Place workers on Ray nodes with the resource `prefill` or `decode`."),
    ] = None
    control_port: Annotated[
        int | None, _cluster_option("Port on which remote gateways join.", min=1, max=65535)
    ] = None
    supervisor: Annotated[
        str | None,
        _cluster_option(
            "Run only gateways, for the supervisor at this address.", "--join", metavar="HOST:PORT"
        ),
    ] = None
    redis_url: Annotated[
        str | None, _cluster_option("Use this Redis instead of starting one.", envvar="KVFERRY_REDIS_URL")
    ] = None
    storage_url: Annotated[
        str | None,
        _cluster_option(
            "A separate Redis for conversations and stored responses.", envvar="KVFERRY_STORAGE_URL"
        ),
    ] = None
    data_dir: Annotated[
        Path | None, _cluster_option("Directory for persistent data.", show_default="~/.local/share/kvferry")
    ] = None

    def __post_init__(self) -> None:
        if self.prefill_at == "remote" and not self.prefill:
            raise typer.BadParameter("--prefill-at remote needs a prefill worker.", param_hint="--prefill")
        if (self.supervisor or self.control_port) and not self.redis_url:
            raise typer.BadParameter("--join and --control-port need a --redis-url that all machines share.")
        if self.storage_url and not self.redis_url:
            raise typer.BadParameter("--storage-url needs --redis-url.")
        if self.node_groups and not (self.ray_address or self.supervisor):
            raise typer.BadParameter("--node-groups needs --ray-address.")


@dataclass
class AutoscalerFlags:
    first_token_ms: Annotated[
        float | None, _autoscaler_option("p90 TTFT target; enables the autoscaler.", callback=check_positive)
    ] = None
    per_token_ms: Annotated[
        float | None, _autoscaler_option("p90 TPOT target; enables the autoscaler.", callback=check_positive)
    ] = None
    extra_prefill: Annotated[int, _autoscaler_option("Maximum extra prefill workers.", min=0)] = 0
    extra_decode: Annotated[int, _autoscaler_option("Maximum extra decode workers.", min=0)] = 0
    planner_interval: Annotated[
        float, _autoscaler_option("Seconds between scaling decisions.", min=0.1, callback=check_positive)
    ] = _AUTOSCALER_DEFAULTS.interval_s
    scale_down_after: Annotated[
        float,
        _autoscaler_option(
            "Seconds of surplus capacity before a worker is drained.", callback=check_positive
        ),
    ] = _AUTOSCALER_DEFAULTS.scale_down_s

    def to_config(self) -> AutoscalerConfig | None:
        if self.first_token_ms or self.per_token_ms:
            return AutoscalerConfig(
                ttft_s=self.first_token_ms and self.first_token_ms / 1000,
                tpot_s=self.per_token_ms and self.per_token_ms / 1000,
                max_extra_prefill=self.extra_prefill,
                max_extra_decode=self.extra_decode,
                interval_s=self.planner_interval,
                scale_down_s=self.scale_down_after,
            )
        if self.extra_prefill or self.extra_decode:
            raise typer.BadParameter(
                "--extra-prefill and --extra-decode need --first-token-ms or --per-token-ms."
            )
        return None
