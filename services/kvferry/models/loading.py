"""Loads a model's weights and computes their digest."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from msgspec import structs

from kvferry.core.kv_identity import describe_for_identity
from kvferry.model_loader.checkpoint import Checkpoint
from kvferry.model_loader.dense_parameter import TensorMap
from kvferry.models.spec import ModelSpec


def load_weights(spec: ModelSpec, tensors: TensorMap) -> bytes:
    """Fill `tensors` in place. Return a digest of the weights and the architecture.

    The digest does not depend on the rank or on the tensor-parallel size.
    """
    weights_digest = (
        _load_dummy_weights(spec, tensors)
        if spec.config.load_format == "dummy"
        else _load_checkpoint(spec, tensors)
    )
    unsharded_spec = (
        spec
        if spec.config.ranks == 1
        else replace(spec, config=structs.replace(spec.config, ranks=1, rank=0))
    )
    architecture, tensor_specs = describe_for_identity(spec.architecture), unsharded_spec.get_tensor_specs()
    description = f"{architecture} {spec.precision.fp8_inputs} {tensor_specs}"
    return hashlib.sha256(description.encode() + weights_digest).digest()


def _load_checkpoint(spec: ModelSpec, tensors: TensorMap) -> bytes:
    checkpoint = Checkpoint(Path(spec.config.path))
    spec.validate_checkpoint(checkpoint)  # The directory may have changed since `spec` was read.
    # Hashing releases the GIL, and pages the files in ahead of the copies.
    with ThreadPoolExecutor() as pool:
        digests = pool.map(checkpoint.hash_tensor, sorted(checkpoint.tensors))
        for parameter in spec.parameters:
            parameter.load(checkpoint, tensors)
        weights_digest = b"".join(digests)
    checkpoint.verify_files_unchanged()  # Otherwise the digest may not match the loaded bytes.
    return weights_digest


def _load_dummy_weights(spec: ModelSpec, tensors: TensorMap) -> bytes:
    device = next(iter(tensors.values())).device
    generator = torch.Generator(device).manual_seed(0)
    for parameter in spec.parameters:
        parameter.randomize(generator, tensors)
    if any(".experts." in name for name in tensors):
        # Attention with random weights averages the context, so hidden states would converge and select
        # the same experts. Large embeddings keep the hidden states distinct.
        tensors["model.embed_tokens.weight"].mul_(
            (spec.hidden_size * spec.architecture.config.num_hidden_layers) ** 0.5
        )
    # The values that a seed generates depend on the device model and the torch version.
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"dummy {device_name} {torch.__version__}".encode()
