"""The protocols through which the executor and the worker use a model.

A forward pass never synchronizes with the device or branches on tensor values, so a CUDA graph can
capture it.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from kvferry_kernels.batch import ForwardBatch


class ModelOutput(NamedTuple):
    """The result of a forward pass. Each tensor has one row per token."""

    hidden_states: torch.Tensor
    # The last layer's attention output if the rest of that layer was deferred, otherwise None.
    attention_output: torch.Tensor | None = None

    def slice_rows(self, num_rows: int) -> "ModelOutput":
        """Return views of the first `num_rows` rows."""
        hidden_states, deferred = self
        return ModelOutput(hidden_states[:num_rows], None if deferred is None else deferred[:num_rows])

    def select_rows(self, row_indices: torch.Tensor) -> "ModelOutput":
        """Return a copy of the rows at `row_indices`."""
        hidden_states, deferred = self
        return ModelOutput(
            hidden_states.index_select(0, row_indices),
            None if deferred is None else deferred.index_select(0, row_indices),
        )


class DraftModel(Protocol):
    """A model that proposes draft tokens from the hidden states of a target model."""

    # If True, all draft steps of a sequence reuse the attention metadata of its first draft step.
    reuses_topk: bool

    def store_context(self, token_ids: torch.Tensor, output: ModelOutput, batch: ForwardBatch) -> None:
        """Write the draft model's KV cache for `token_ids`.

        Call it after every forward pass of the target model, which must use `finish_last_layer=True`.
        """

    def forward_draft(
        self, token_ids: torch.Tensor, previous_hidden_states: torch.Tensor | None, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits that follow `token_ids`, and the next step's `previous_hidden_states`.

        The first draft step passes None, and the hidden states are then read from the cache.
        """

    def store_hidden_states(
        self, output: ModelOutput, kv_caches: list[torch.Tensor], block_ids: torch.Tensor
    ) -> None:
        """Store row `i` of `output` as the last hidden state of block `block_ids[i]`."""


class CausalLM(Protocol):
    """A decoder-only language model over a paged KV cache."""

    @property
    def draft_model(self) -> DraftModel | None:
        """The draft model that the architecture created, if speculative decoding needs one."""

    def embed_tokens(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Return the input embeddings of `token_ids` in a new [num_tokens, hidden_size] tensor."""

    def forward(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, finish_last_layer: bool = False
    ) -> ModelOutput:
        """Run the layers on the input embeddings `hidden_states`, which are overwritten, and write their KV.

        Unless `finish_last_layer` is set, the model may defer everything after the last attention to
        `compute_logits`, which receives only the sampled rows.
        """

    def compute_logits(self, output: ModelOutput) -> torch.Tensor:
        """Return [num_rows, vocab_size] logits for any rows of an output. It may overwrite `output`."""

    def compute_final_hidden_states(self, output: ModelOutput) -> torch.Tensor:
        """Return the input of the LM head for any rows of an output. It may overwrite `output`."""


# Maps (layer_index, query, softmax_scale) to the attention output. `query` is
# [num_tokens, num_heads, head_dim], and the result is [num_tokens, num_heads * head_dim].
type ExternalAttention = Callable[[int, torch.Tensor, float], Awaitable[torch.Tensor]]


@runtime_checkable
class SupportsExternalAttention(Protocol):
    """A model whose caller can compute attention, for example over KV that is not on the device."""

    async def forward_with_external_attention(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, compute_attention: ExternalAttention
    ) -> ModelOutput:
        """Like `forward`, but await `compute_attention` in each layer, after the layer has written its KV.

        The KV cache layout must be uniform full attention. The metadata in `batch` is not read.
        """


@runtime_checkable
class SupportsKeyRotation(Protocol):
    """A model whose cached keys may be movable to other positions by a rotation."""

    def get_shared_rope_table(self) -> torch.Tensor | None:
        """Return the [position, cos | sin] table with which every layer rotates its whole keys.

        Return None if the layers use different tables, or any of them uses another kind of attention.
        """
