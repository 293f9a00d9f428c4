"""Runs a draft model that shares the target model's KV cache blocks."""

from array import array
from functools import partial

import numpy as np
import torch
from msgspec import structs

from kvferry.device.runtime import copy_to_device
from kvferry.executor.cuda_graphs import CudaGraphCache
from kvferry.executor.input_buffers import AttentionMetadataList, InputBuffers
from kvferry.models.interfaces import DraftModel, ModelOutput
from kvferry.models.spec import ModelSpec
from kvferry.scheduler.output import ScheduledRequest
from kvferry_kernels.sampling import ops as sampling

MAX_DRAFT_SEQUENCES = 64


class DraftModelRunner:
    """Each draft step leaves its token ids, hidden states and logits at fixed addresses for the next one.

    Draft steps run between the target model's steps, so both can use the same `inputs`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model: DraftModel,
        inputs: InputBuffers,
        kv_caches: list[torch.Tensor],
        graph_sizes: list[int],
    ) -> None:
        self._model = model
        self._inputs = inputs
        self._kv_caches = kv_caches
        self._graphs = CudaGraphCache(graph_sizes)
        create_zeros = kv_caches[0].new_zeros
        self._token_ids = create_zeros(MAX_DRAFT_SEQUENCES, dtype=torch.int32)
        self._hidden_states = create_zeros(MAX_DRAFT_SEQUENCES, spec.hidden_size, dtype=spec.dtype)
        self._logits = create_zeros(MAX_DRAFT_SEQUENCES, spec.vocab_size, dtype=spec.dtype)

    def generate_drafts(
        self, requests: list[ScheduledRequest], settings: torch.Tensor, noise_keys: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return draft token ids and their probabilities, both [request, depth], for one-token `requests`.

        `noise_keys` is [depth, request, 2], and must equal the keys of the samples that verify the drafts.
        """
        num_requests, token_ids, probabilities = len(requests), [], []
        size, logits = self._graphs.get_padded_size(num_requests), self._logits[:num_requests]
        for depth, keys in enumerate(noise_keys):
            is_first = depth == 0
            self._inputs.upload(requests, size)
            if is_first or not self._model.reuses_topk:
                metadata = self._inputs.build_attention_metadata(requests, [1] * num_requests)
            if not self._graphs.try_replay((size, is_first, *metadata)):
                self._run_model(size, is_first, metadata)
            # The clone has the alignment that the kernel was compiled for.
            sampled = sampling.sample_tokens(logits, settings, keys.clone(), None)
            self._token_ids[:num_requests] = sampled
            token_ids.append(sampled)
            probabilities.append(logits.softmax(1, dtype=torch.float32).gather(1, sampled[:, None].long()))
            requests = [_advance_request(request) for request in requests]
        return torch.stack(token_ids, 1), torch.cat(probabilities, 1)

    def restore_hidden_states(self, output: ModelOutput, rows: list[int], block_ids: list[int]) -> None:
        """Store row `rows[i]` of `output` as the last hidden state of block `block_ids[i]`."""
        row_indices, target_blocks = (
            copy_to_device(np.array(values, np.int32), self._logits.device) for values in (rows, block_ids)
        )
        self._model.store_hidden_states(output.select_rows(row_indices), self._kv_caches, target_blocks)

    def capture_cuda_graphs(self) -> None:
        sizes = self._graphs.sizes
        steps = [
            ((size, is_first, *metadata), partial(self._run_model, size, is_first, metadata))
            for size in reversed(sizes)
            if size <= MAX_DRAFT_SEQUENCES
            for is_first in (True, False)
            for metadata in self._inputs.iter_capture_metadata(size)
        ]

        def warm_up() -> None:
            for _, run_step in steps:
                run_step()

        torch.cuda.synchronize()
        self._graphs.capture(partial(self._inputs.upload, [], sizes[-1]), warm_up, steps)

    def _run_model(self, size: int, is_first: bool, metadata: AttentionMetadataList) -> None:
        token_ids, batch = self._inputs.build_forward_batch(size, metadata)
        previous_hidden_states = None
        if not is_first:
            token_ids, previous_hidden_states = self._token_ids[:size], self._hidden_states[:size]
        self._logits[:size], self._hidden_states[:size] = self._model.forward_draft(
            token_ids, previous_hidden_states, batch
        )


def _advance_request(request: ScheduledRequest) -> ScheduledRequest:
    """Return the next position's request. Its token is a placeholder for the draft on the device."""
    position = request.start + 1
    return structs.replace(request, start=position, end=position, token_ids=array("i"), draft_token_ids=[0])
