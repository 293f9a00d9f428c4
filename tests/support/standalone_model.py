"""Runs a model on one sequence, without an engine."""

from array import array
from itertools import pairwise

import torch

from kvferry.core.config import ModelConfig
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.sharding import shard_layout
from kvferry.models.loading import load_weights
from kvferry.models.spec import load_model_spec
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import ForwardBatch, LayerCache

BLOCK_SIZE = 16


def _allocate_nan_tensor(shape, dtype, device):
    """Set every bit, which is NaN in every float format, so that a tensor that is not loaded is detected."""
    return torch.full((*shape, dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)[..., 0]


class StandaloneModel:
    def __init__(self, directory, device="cpu", process_group=None, **settings):
        self.device = torch.device(device)
        self.spec = load_model_spec(ModelConfig(path=str(directory), **settings), self.device)
        self.tensors = {
            name: _allocate_nan_tensor(shape, dtype, device)
            for name, (shape, dtype) in self.spec.get_tensor_specs().items()
        }
        self.digest = load_weights(self.spec, self.tensors)
        self.model = self.spec.build_model(self.tensors, process_group=process_group)

    def compute_logits(self, tokens, num_decode_steps=3):
        """Return float32 logits at every position, from two prefill chunks and `num_decode_steps` steps."""
        model, dtype = self.model, self.spec.dtype
        layout = shard_layout(
            KVCacheLayout(self.spec.kv_cache_specs, dtype, BLOCK_SIZE), self.spec.tp_group.world_size
        )
        block_table = array("i", range(len(tokens) // BLOCK_SIZE + 1))
        buffers = torch.zeros(len(layout.groups), len(block_table), layout.block_bytes, dtype=torch.uint8)
        views = [layout.get_layer_views(buffer) for buffer in buffers.to(self.device)]
        caches = [views[offset.group][index] for index, offset in enumerate(layout.layer_offsets)]
        builders = {
            spec: spec.create_metadata_builder(
                caches[layout.specs.index(spec)], dtype, len(tokens), BLOCK_SIZE
            )
            for spec in set(layout.specs)
        }
        boundaries = [0, len(tokens) // 3, *range(len(tokens) - num_decode_steps, len(tokens) + 1)]
        logits = []
        for start, end in pairwise(boundaries):
            positions = torch.arange(start, end, dtype=torch.int32, device=self.device)
            spans = [QuerySpan(block_table, start, end - start)]
            metadata = {spec: builder.build(spans) for spec, builder in builders.items()}
            layers = [
                LayerCache(cache, positions, metadata[spec])
                for cache, spec in zip(caches, layout.specs, strict=True)
            ]
            token_ids = torch.tensor(tokens[start:end], dtype=torch.int32, device=self.device)
            output = model.forward(model.embed_tokens(token_ids), ForwardBatch(positions, layers))
            logits.append(model.compute_logits(output).float().cpu())
        return torch.cat(logits)
