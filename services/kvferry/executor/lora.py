"""Selects the LoRA adapter of each token in a step."""

from contextlib import AbstractContextManager

import numpy as np
import torch

from kvferry.device.runtime import copy_to_device, to_pinned_tensor
from kvferry.models.lora import LoraWeightPool
from kvferry.scheduler.output import ScheduledRequest


class LoraManager:
    """Keeps each token's slot in `weight_pool` at a fixed device address, which CUDA graphs read."""

    def __init__(self, weight_pool: LoraWeightPool, max_num_tokens: int) -> None:
        self.weight_pool = weight_pool
        self._device_slots = weight_pool.slots.new_full((max_num_tokens,), -1, dtype=torch.int32)
        self._host_slots = np.empty(0, np.int32)

    def upload_token_slots(self, requests: list[ScheduledRequest], query_lengths: list[int]) -> bool:
        """Queue the copy of each token's slot. Return False, without copying, if no request uses LoRA."""
        request_slots = [request.lora_slot for request in requests]
        if max(request_slots) < 0:
            return False
        token_slots = np.repeat(request_slots, query_lengths)
        self._host_slots = np.full(len(self._device_slots), -1, np.int32)
        self._host_slots[: len(token_slots)] = token_slots
        pinned_slots = to_pinned_tensor(self._host_slots, self._device_slots.device)
        self._device_slots.copy_(pinned_slots, non_blocking=True)
        return True

    def activate_token_slots(self) -> AbstractContextManager[None]:
        """Apply the uploaded slots to a forward pass over all of the step's tokens."""
        return self.weight_pool.activate_slots(self._device_slots)

    def activate_row_slots(self, rows: list[int]) -> AbstractContextManager[None]:
        """Apply the uploaded slots to the deferred part of the last layer, which runs only on `rows`."""
        row_slots = copy_to_device(self._host_slots[rows], self._device_slots.device)
        return self.weight_pool.activate_slots(row_slots)
