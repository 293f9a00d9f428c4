"""Decides how many draft tokens a step may verify."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DraftPolicy:
    max_draft_tokens: int  # For each sequence.
    token_budget: int  # A step is memory-bound up to this many tokens. Drafts use only the unused part.
    min_probability: float  # The minimum acceptance probability of a draft token at batch size 1.
    min_draft_tokens: int  # Fewer do not compensate for the overlap that the next step loses.
    max_num_batched_tokens: int

    def get_max_draft_tokens(self, num_step_tokens: int, batch_size: int) -> int:
        """Return the limit for each of `batch_size` sequences in a step of `num_step_tokens`."""
        num_unused_tokens = min(self.token_budget, self.max_num_batched_tokens) - num_step_tokens
        return min(self.max_draft_tokens, num_unused_tokens // batch_size)

    def get_min_probability(self, batch_size: int) -> float:
        """Return a threshold that rises from `min_probability` to 1 as the batch fills `token_budget`."""
        return self.min_probability + (1 - self.min_probability) * (batch_size - 1) / self.token_budget

    def should_verify(self, num_draft_tokens: int, batch_size: int) -> bool:
        return bool(num_draft_tokens >= self.min_draft_tokens * batch_size**0.5)
