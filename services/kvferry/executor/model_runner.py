"""Runs one rank's model on a scheduler step. On a GPU, no step synchronizes with the device."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch

from kvferry.device.runtime import copy_to_device
from kvferry.executor.cuda_graphs import CudaGraphCache, get_cuda_graph_sizes
from kvferry.executor.draft_runner import DraftModelRunner
from kvferry.executor.input_buffers import AttentionMetadataList, InputBuffers
from kvferry.executor.lora import LoraManager
from kvferry.executor.sampler import warm_up_sampling_kernels
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.models.interfaces import CausalLM, ModelOutput
from kvferry.models.spec import ModelSpec
from kvferry.scheduler.output import SchedulerOutput
from kvferry.scheduler.policy import SchedulerConfig

# Up to this size a graph includes the whole last layer, because launching its rest would cost more.
_MAX_FULL_FORWARD_TOKENS = 256
_WARMUP_SIZES = (1, 16, 64, 128, 256, 512, 1024)  # With the largest size, these use nearly every kernel.


class ModelRunner:
    """Graphs are keyed by `(num_tokens, has_lora, *attention_metadata)`."""

    def __init__(
        self,
        spec: ModelSpec,
        model: CausalLM,
        layout: KVCacheLayout,
        kv_cache_buffer: torch.Tensor,
        config: SchedulerConfig,
        lora_manager: LoraManager | None = None,
    ) -> None:
        self.spec = spec
        self.model = model
        self.layout = layout
        self.kv_cache_buffer = kv_cache_buffer
        self.device = kv_cache_buffer.device
        self.kv_caches = layout.get_layer_views(kv_cache_buffer)
        self.lora_manager = lora_manager
        self._max_num_seqs = config.max_num_seqs
        self._inputs = InputBuffers(layout, self.kv_caches, spec.dtype, config.max_num_batched_tokens)
        self.metadata_builders = self._inputs.metadata_builders
        graph_sizes = get_cuda_graph_sizes(config.max_num_batched_tokens) if kv_cache_buffer.is_cuda else []
        self._graphs = CudaGraphCache(graph_sizes)
        self._graph_outputs: dict[bool, ModelOutput] = {}  # The graphs' output buffers, by `has_lora`.
        self._draft_model = model.draft_model
        self.draft_runner: DraftModelRunner | None = None
        if self._draft_model:
            self.draft_runner = DraftModelRunner(
                spec, self._draft_model, self._inputs, self.kv_caches, graph_sizes
            )
        self._lora_output: ModelOutput | None = None  # The last step's output, if that step used LoRA.
        self.output_dtypes: set[torch.dtype] = set()  # Those of the last forward pass that ran eagerly.

    def execute_model(self, step: SchedulerOutput) -> ModelOutput:
        """Return a row for each token and draft token of `step`. The next call may overwrite the rows."""
        requests, lora = step.requests, self.lora_manager
        query_lengths = [request.end - request.start + len(request.draft_token_ids) for request in requests]
        has_lora = lora is not None and lora.upload_token_slots(requests, query_lengths)
        self._lora_output = None
        size = self._graphs.get_padded_size(sum(query_lengths))
        self._inputs.upload(requests, size)
        metadata = self._inputs.build_attention_metadata(requests, query_lengths)
        if self._graphs.try_replay((size, has_lora, *metadata)):
            hidden_states, attention_output = self._graph_outputs[has_lora]
            is_finished = self._should_finish_last_layer(size)
            output = ModelOutput(hidden_states, None if is_finished else attention_output)
        else:
            with self._activate_token_slots(has_lora):
                output = self._run_model(size, metadata)
        if has_lora:
            self._lora_output = output
        return output

    def compute_logits(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        """Return the logits of the ascending `rows`, which may be overwritten in `output`."""
        with self._activate_row_slots(output, rows):
            if rows[-1] == len(rows) - 1:
                return self.model.compute_logits(output.slice_rows(len(rows)))
            return self.model.compute_logits(output.select_rows(copy_to_device(np.array(rows), self.device)))

    def compute_final_hidden_states(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        """Return the LM head's input for `rows`, leaving `output` unchanged."""
        with self._activate_row_slots(output, rows):
            row_indices = copy_to_device(np.array(rows), self.device)
            return self.model.compute_final_hidden_states(output.select_rows(row_indices))

    def store_sampled_tokens(self, token_ids: torch.Tensor) -> None:
        self._inputs.store_sampled_tokens(token_ids)

    def capture_cuda_graphs(self) -> None:
        """Capture every graph on inputs that are all padding, so that no KV cache block is written."""
        if not self._graphs.sizes:
            return
        for has_lora in (False, True) if self.lora_manager else (False,):
            with self._activate_token_slots(has_lora):
                self._capture_target_graphs(has_lora)
        if self.draft_runner:
            self.draft_runner.capture_cuda_graphs()

    def _capture_target_graphs(self, has_lora: bool) -> None:
        inputs, sizes = self._inputs, self._graphs.sizes
        max_size = sizes[-1]

        def warm_up() -> None:
            output = self._run_model(max_size, next(inputs.iter_capture_metadata(max_size)))
            self._graph_outputs[has_lora] = output
            for size in (size for size in sizes if size in _WARMUP_SIZES or size == max_size):
                for metadata in inputs.iter_capture_metadata(size):
                    self._run_model(size, metadata)
                logits = self.compute_logits(output, list(range(min(size, self._max_num_seqs))))
            warm_up_sampling_kernels(logits)

        def run_step(size: int, metadata: AttentionMetadataList) -> None:
            output = self._run_model(size, metadata)
            for buffer, tensor in zip(self._graph_outputs[has_lora], output, strict=True):
                if buffer is not None and tensor is not None:
                    buffer[:size] = tensor

        steps = (
            ((size, has_lora, *metadata), partial(run_step, size, metadata))
            for size in reversed(sizes)
            for metadata in inputs.iter_capture_metadata(size)
        )
        self._graphs.capture(partial(inputs.upload, [], max_size), warm_up, steps)
        for size in sizes:  # Make cuBLAS load its LM head kernels before the first request.
            if size <= self._max_num_seqs:
                self.compute_logits(self._graph_outputs[has_lora], list(range(size)))

    def _run_model(self, size: int, metadata: AttentionMetadataList) -> ModelOutput:
        token_ids, batch = self._inputs.build_forward_batch(size, metadata)
        output = self.model.forward(
            self.model.embed_tokens(token_ids), batch, self._should_finish_last_layer(size)
        )
        if self._draft_model:
            self._draft_model.store_context(token_ids, output, batch)
        self.output_dtypes = {tensor.dtype for tensor in output if tensor is not None}
        return output

    def _should_finish_last_layer(self, size: int) -> bool:
        """A draft model reads the final hidden state of every token."""
        is_small_graph = bool(self._graphs.sizes) and size <= _MAX_FULL_FORWARD_TOKENS
        return is_small_graph or self._draft_model is not None

    def _activate_token_slots(self, has_lora: bool) -> AbstractContextManager[None]:
        return self.lora_manager.activate_token_slots() if self.lora_manager and has_lora else nullcontext()

    def _activate_row_slots(self, output: ModelOutput, rows: list[int]) -> AbstractContextManager[None]:
        if self.lora_manager and output is self._lora_output:
            return self.lora_manager.activate_row_slots(rows)
        return nullcontext()
