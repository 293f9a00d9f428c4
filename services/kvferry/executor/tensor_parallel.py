"""Runs each executor operation on every tensor-parallel rank. Only rank 0 schedules and samples.

Rank 0 sends a command before it runs the operation, because the operation blocks in a collective until every
rank has entered it. Tensor arguments follow in a broadcast, so that no host waits for its device.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple, assert_never

import torch
from msgspec import Struct, msgpack, structs

from kvferry.distributed.process_group import ProcessGroup
from kvferry.executor.executor import Executor
from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.output import ScheduledRequest, SchedulerOutput


class _TensorSpec(Struct, array_like=True):
    shape: list[int]
    dtype: str


class ExecuteModel(Struct, tag=True):
    step: bytes  # A `SchedulerOutput` from `_StepEncoder`.


class ComputeLogits(Struct, tag=True):
    rows: list[int]


class ComputeFinalHiddenStates(Struct, tag=True):
    rows: list[int]


class StoreSampledTokens(Struct, tag=True):
    token_ids: _TensorSpec


class GenerateDrafts(Struct, tag=True):
    step: bytes
    settings: _TensorSpec
    noise_keys: _TensorSpec


class RestoreHiddenStates(Struct, tag=True):
    rows: list[int]
    block_ids: list[int]


class LoadLora(Struct, tag=True):
    slot: int
    packed_adapter: _TensorSpec


ExecutorCommand = (
    ExecuteModel
    | ComputeLogits
    | ComputeFinalHiddenStates
    | StoreSampledTokens
    | GenerateDrafts
    | RestoreHiddenStates
    | LoadLora
)


class RankGroup(NamedTuple):
    """Rank 0's connections to the other ranks."""

    process_group: ProcessGroup
    send_command: Callable[[ExecutorCommand], None]


class _StepEncoder:
    """Encodes steps, with empty `block_ids` for a request whose tables equal those of the previous step."""

    def __init__(self) -> None:
        self._encoder = msgpack.Encoder(enc_hook=array.tobytes)
        self._block_tables: dict[str, list[bytes]] = {}

    def encode(self, step: SchedulerOutput) -> bytes:
        previous_tables, self._block_tables = self._block_tables, {}
        requests = []
        for request in step.requests:
            tables = [table.tobytes() for table in request.block_ids]
            self._block_tables[request.request_id] = tables
            is_unchanged = tables == previous_tables.get(request.request_id)
            requests.append(structs.replace(request, block_ids=[]) if is_unchanged else request)
        return self._encoder.encode(structs.replace(step, requests=requests))


class _StepDecoder:
    """Decodes the steps of one `_StepEncoder`, in order."""

    def __init__(self) -> None:
        self._decoder = msgpack.Decoder(SchedulerOutput, dec_hook=lambda _type, data: array("i", data))
        self._block_tables: dict[str, list[array[int]]] = {}

    def decode(self, data: bytes) -> SchedulerOutput:
        step = self._decoder.decode(data)
        for request in step.requests:
            request.block_ids = request.block_ids or self._block_tables[request.request_id]
        self._block_tables = {request.request_id: request.block_ids for request in step.requests}
        return step


class TensorParallelExecutor:
    """Rank 0's executor. It sends each operation to the other ranks, then runs it on `local_executor`."""

    def __init__(self, local_executor: Executor, rank_group: RankGroup) -> None:
        self.model_runner = local_executor.model_runner
        self._local_executor = local_executor
        self._process_group, self._send_command = rank_group
        self._step_encoder = _StepEncoder()
        self._last_output: ModelOutput | None = None

    def execute_model(self, step: SchedulerOutput) -> ModelOutput:
        self._send_command(ExecuteModel(self._step_encoder.encode(step)))
        self._last_output = self._local_executor.execute_model(step)
        return self._last_output

    def compute_logits(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        assert output is self._last_output
        self._send_command(ComputeLogits(rows))
        return self._local_executor.compute_logits(output, rows)

    def compute_final_hidden_states(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        assert output is self._last_output
        self._send_command(ComputeFinalHiddenStates(rows))
        return self._local_executor.compute_final_hidden_states(output, rows)

    def store_sampled_tokens(self, token_ids: torch.Tensor) -> None:
        self._send_command(StoreSampledTokens(_get_tensor_spec(token_ids)))
        self._send_tensors(token_ids)
        self._local_executor.store_sampled_tokens(token_ids)

    def generate_drafts(
        self, requests: list[ScheduledRequest], settings: torch.Tensor, noise_keys: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        step = self._step_encoder.encode(SchedulerOutput(requests))
        self._send_command(GenerateDrafts(step, _get_tensor_spec(settings), _get_tensor_spec(noise_keys)))
        self._send_tensors(settings, noise_keys)
        return self._local_executor.generate_drafts(requests, settings, noise_keys)

    def restore_hidden_states(self, output: ModelOutput, rows: list[int], block_ids: list[int]) -> None:
        assert output is self._last_output
        self._send_command(RestoreHiddenStates(rows, block_ids))
        self._local_executor.restore_hidden_states(output, rows, block_ids)

    def load_lora(self, slot: int, packed_adapter: torch.Tensor) -> None:
        self._send_command(LoadLora(slot, _get_tensor_spec(packed_adapter)))
        self._send_tensors(packed_adapter)
        self._local_executor.load_lora(slot, packed_adapter)

    def _send_tensors(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._process_group.broadcast(tensor.clone(memory_format=torch.contiguous_format))


class ExecutorCommandHandler:
    """Runs the commands of a `TensorParallelExecutor` on a rank other than 0."""

    _last_output: ModelOutput

    def __init__(self, local_executor: Executor, process_group: ProcessGroup) -> None:
        self._local_executor = local_executor
        self._process_group = process_group
        self._step_decoder = _StepDecoder()

    def run_command(self, command: ExecutorCommand) -> None:
        executor = self._local_executor
        match command:
            case ExecuteModel(step):
                self._last_output = executor.execute_model(self._step_decoder.decode(step))
            case ComputeLogits(rows):
                executor.compute_logits(self._last_output, rows)
            case ComputeFinalHiddenStates(rows):
                executor.compute_final_hidden_states(self._last_output, rows)
            case StoreSampledTokens(token_ids):
                executor.store_sampled_tokens(self._receive_tensor(token_ids))
            case GenerateDrafts(step, settings, noise_keys):
                requests = self._step_decoder.decode(step).requests
                executor.generate_drafts(
                    requests, self._receive_tensor(settings), self._receive_tensor(noise_keys)
                )
            case RestoreHiddenStates(rows, block_ids):
                executor.restore_hidden_states(self._last_output, rows, block_ids)
            case LoadLora(slot, packed_adapter):
                executor.load_lora(slot, self._receive_tensor(packed_adapter))
            case _:
                assert_never(command)

    def _receive_tensor(self, spec: _TensorSpec) -> torch.Tensor:
        device = self._local_executor.model_runner.device
        tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
        return self._process_group.broadcast(tensor)


def _get_tensor_spec(tensor: torch.Tensor) -> _TensorSpec:
    return _TensorSpec(list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
