"""The `kvferry serve` command, which starts and supervises a cluster."""

import os
from functools import partial
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from kvferry.cli.arguments import hide_arguments
from kvferry.cli.flags.cluster import AutoscalerFlags, ClusterFlags
from kvferry.cli.flags.engine import EngineFlags, LoraFlags
from kvferry.cli.flags.gateway import ApiFlags, ObservabilityFlags
from kvferry.cli.flags.groups import expand_flag_groups
from kvferry.cli.foreground import run_in_foreground
from kvferry.cli.join_options import parse_address, read_cluster_secret
from kvferry.cli.observability_options import resolve_data_dir
from kvferry.cli.requirements import require_cluster_packages
from kvferry.cluster.config import EngineConfig
from kvferry.cluster.hub import ModelSource
from kvferry.cluster.launch import join_cluster, launch_cluster
from kvferry.core import logs
from kvferry.core.errors import StartupError


@expand_flag_groups
def serve(
    model: Annotated[str, typer.Argument(help="Hugging Face model name, or a directory.")],
    api: ApiFlags,
    cluster: ClusterFlags,
    autoscaler: AutoscalerFlags,
    observability: ObservabilityFlags,
    engine: EngineFlags,
    lora: LoraFlags,
) -> None:
    """Serve a model over HTTP and gRPC."""
    hide_arguments("--api-key", "--admin-key", "--redis-url", "--storage-url", "--otlp-traces-endpoint")
    os.environ[logs.LOG_FORMAT_ENV_VAR] = observability.log_format
    if api.api_server_count == 0 and (cluster.supervisor or not cluster.control_port):
        raise typer.BadParameter("--api-server-count 0 needs --control-port, and cannot be used with --join.")
    data_dir = resolve_data_dir(cluster.data_dir)
    try:
        gateway = observability.apply_to_config(api.to_gateway_config(model), data_dir)
    except StartupError as error:
        raise typer.BadParameter(str(error)) from None
    gateway = replace(
        gateway,
        first_token_ms=autoscaler.first_token_ms or gateway.first_token_ms,
        per_token_ms=autoscaler.per_token_ms or gateway.per_token_ms,
        lora_dir=str(lora.lora_dir) if lora.lora_dir else None,
        lora_modules=lora.parse_modules(),
        storage_url=cluster.storage_url,
    )
    source = ModelSource(model, engine.revision)
    engine_config = EngineConfig(
        source=source,
        model=engine.to_model_config(lora.to_config(), cluster.enable_expert_parallel),
        cache=engine.to_cache_config(cluster.kv_lease),
        batch=engine.to_batch_config(observability.profile_kernels),
        offload=engine.to_offload_config(data_dir),
        num_prefill_workers=cluster.prefill,
        num_decode_workers=cluster.decode,
        prefill_at=cluster.prefill_at,
        prefill_tp_size=cluster.prefill_tensor_parallel_size or cluster.tensor_parallel_size,
        decode_tp_size=cluster.decode_tensor_parallel_size or cluster.tensor_parallel_size,
        ray_address=cluster.ray_address,
        worker_timeout_s=cluster.worker_timeout,
        node_groups=cluster.node_groups,
        control_port=cluster.control_port,
        autoscaler=autoscaler.to_config(),
    )
    options: dict[str, Any] = {"num_gateways": api.api_server_count, "redis_url": cluster.redis_url}
    if cluster.supervisor:
        address, secret = parse_address(cluster.supervisor), read_cluster_secret("--join")
        run_in_foreground(
            f"Starting gateways for {model}",
            partial(join_cluster, source, gateway, address, secret=secret, **options),
        )
    else:
        require_cluster_packages()
        options["secret"] = read_cluster_secret("--control-port") if cluster.control_port else None
        start = partial(launch_cluster, engine_config, gateway, data_dir=data_dir, **options)
        run_in_foreground(
            f"Starting {model} on {cluster.prefill} prefill and {cluster.decode} decode workers", start
        )
