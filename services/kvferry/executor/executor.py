"""The interface through which an engine runs its model, and the implementation for one rank."""

from typing import Protocol

import torch

from kvferry.executor.model_runner import ModelRunner
from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.output import ScheduledRequest, SchedulerOutput


class Executor(Protocol):
    """Every operation that runs layers, or changes what they read, on all of a worker's ranks.

    Operations are queued on the device in call order. Results are rank 0's. With several ranks, `output`
    must be the result of the last `execute_model`.
    """

    @property
    def model_runner(self) -> ModelRunner:
        """Rank 0's runner, for reading its model, KV cache layout and device."""

    def execute_model(self, step: SchedulerOutput) -> ModelOutput:
        """Return a row for each token and draft token of `step`. The next call may overwrite the rows."""

    def compute_logits(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        """Return the logits of the ascending `rows`, which may be overwritten in `output`."""

    def compute_final_hidden_states(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        """Return the LM head's input for `rows`, leaving `output` unchanged."""

    def store_sampled_tokens(self, token_ids: torch.Tensor) -> None:
        """Store the samples that the next step's `pending_sample_index` values refer to."""

    def generate_drafts(
        self, requests: list[ScheduledRequest], settings: torch.Tensor, noise_keys: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run `DraftModelRunner.generate_drafts`. The model must have a draft model."""

    def restore_hidden_states(self, output: ModelOutput, rows: list[int], block_ids: list[int]) -> None:
        """Run `DraftModelRunner.restore_hidden_states`. The model must have a draft model."""

    def load_lora(self, slot: int, packed_adapter: torch.Tensor) -> None:
        """Copy a result of `LoraWeightPool.pack_adapter` into `slot`. LoRA must be enabled."""


class LocalExecutor:
    """Runs one rank in this process. Arguments are passed by reference, without encoding."""

    def __init__(self, model_runner: ModelRunner) -> None:
        self.model_runner = model_runner

    def execute_model(self, step: SchedulerOutput) -> ModelOutput:
        return self.model_runner.execute_model(step)

    def compute_logits(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        return self.model_runner.compute_logits(output, rows)

    def compute_final_hidden_states(self, output: ModelOutput, rows: list[int]) -> torch.Tensor:
        return self.model_runner.compute_final_hidden_states(output, rows)

    def store_sampled_tokens(self, token_ids: torch.Tensor) -> None:
        self.model_runner.store_sampled_tokens(token_ids)

    def generate_drafts(
        self, requests: list[ScheduledRequest], settings: torch.Tensor, noise_keys: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.model_runner.draft_runner is not None
        return self.model_runner.draft_runner.generate_drafts(requests, settings, noise_keys)

    def restore_hidden_states(self, output: ModelOutput, rows: list[int], block_ids: list[int]) -> None:
        assert self.model_runner.draft_runner is not None
        self.model_runner.draft_runner.restore_hidden_states(output, rows, block_ids)

    def load_lora(self, slot: int, packed_adapter: torch.Tensor) -> None:
        assert self.model_runner.lora_manager is not None
        self.model_runner.lora_manager.weight_pool.write_slot(slot, packed_adapter)
