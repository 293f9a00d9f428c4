"""Computes a prompt's logprobs or embedding chunk by chunk, without synchronizing with the device."""

from array import array

import numpy as np
import torch

from kvferry.core.messages import SequenceOutput
from kvferry.core.pooling import PoolingOutput, PoolingParams
from kvferry.device.runtime import copy_to_device
from kvferry.executor.executor import Executor
from kvferry.models.interfaces import ModelOutput

_MAX_LOGITS_ROWS = 128  # Bounds the memory of the logits that exist at one time.


class Pooler:
    """Reads each position once, in order, so results from before a preemption remain valid."""

    def __init__(self, params: PoolingParams, prompt: "array[int]") -> None:
        self._params = params
        self._prompt_token_ids = np.array(prompt, np.int64)
        self._remaining_positions = params.get_output_positions(len(prompt))
        self._pooled: torch.Tensor | None = None
        self._results: list[tuple[torch.Tensor, ...]] = []  # Their copies to the host are queued.

    @property
    def num_skippable_tokens(self) -> int:
        """The number of leading tokens whose outputs are not needed, so that their KV may be cached."""
        return self._remaining_positions.start if self._remaining_positions else len(self._prompt_token_ids)

    def process_chunk(
        self, executor: Executor, output: ModelOutput, first_row: int, start: int, end: int
    ) -> None:
        """Read tokens [start, end) from `output`, starting at `first_row`. The sampled row is unchanged."""
        positions = self._remaining_positions[: max(end - self._remaining_positions.start, 0)]
        if not positions:
            return
        assert positions.start >= start
        self._remaining_positions = self._remaining_positions[len(positions) :]
        rows = [first_row + position - start for position in positions]
        if self._params.pooling:
            self._pool(executor.compute_final_hidden_states(output, rows).float(), positions)
            return
        targets = copy_to_device(
            self._prompt_token_ids[positions.start + 1 : positions.stop + 1], executor.model_runner.device
        )
        for offset in range(0, len(rows), _MAX_LOGITS_ROWS):
            part = slice(offset, offset + _MAX_LOGITS_ROWS)
            self._compute_prompt_logprobs(executor.compute_logits(output, rows[part]), targets[part, None])

    def write_output(self, output: SequenceOutput) -> None:
        """Add the results to the first `output`. Their copies were queued before that of its token."""
        columns = zip(*self._results, strict=True)
        output.readings = PoolingOutput(
            *(b"".join(part.numpy().tobytes() for part in each) for each in columns)
        )
        if self._params.alone:
            output.token_ids, output.logprobs, output.finish = [], None, "length"

    def _compute_prompt_logprobs(self, logits: torch.Tensor, targets: torch.Tensor) -> None:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        target_logprobs, (values, ids) = logprobs.gather(1, targets), logprobs.topk(self._params.top)
        ranks = (logprobs > target_logprobs).sum(1, keepdim=True, dtype=torch.int32) + 1
        self._copy_to_host(torch.cat([target_logprobs, values], 1), torch.cat([ranks, ids.int()], 1))

    def _pool(self, hidden_states: torch.Tensor, positions: range) -> None:
        pooling, num_tokens = self._params.pooling, len(self._prompt_token_ids)
        if pooling == "weightedmean":
            hidden_states = (
                hidden_states
                * torch.arange(positions.start + 1, positions.stop + 1, device=hidden_states.device)[:, None]
            )
        if self._pooled is not None:
            hidden_states = torch.cat([self._pooled[None], hidden_states])
        self._pooled = hidden_states.amax(0) if pooling == "max" else hidden_states.sum(0)
        if not self._remaining_positions:
            divisors = {
                "mean": num_tokens,
                "weightedmean": num_tokens * (num_tokens + 1) / 2,
                "mean_sqrt_len_tokens": num_tokens**0.5,
            }
            self._copy_to_host(self._pooled / divisors.get(str(pooling), 1))

    def _copy_to_host(self, *tensors: torch.Tensor) -> None:
        self._results.append(tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors))
