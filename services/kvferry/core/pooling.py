"""Parameters and results of embedding and prompt-logprob requests."""

from typing import Literal

from msgspec import Struct

PoolingType = Literal["lasttoken", "cls", "mean", "weightedmean", "mean_sqrt_len_tokens", "max"]


class PoolingParams(Struct, frozen=True, kw_only=True):
    """Requests an embedding if `pooling` is set, and otherwise prompt logprobs from position `start`."""

    pooling: PoolingType | None = None
    start: int = 1  # The token at position 0 has no logprob.
    top: int = 0  # The number of top alternatives for each token.
    alone: bool = True  # If true, the request generates no tokens.

    def get_output_positions(self, num_tokens: int) -> range:
        """Return the positions whose hidden states are needed, and so computed even if their KV is cached."""
        match self.pooling:
            case None:
                return range(min(self.start, num_tokens) - 1, num_tokens - 1)
            case "lasttoken":
                return range(num_tokens - 1, num_tokens)
            case "cls":
                return range(1)
        return range(num_tokens)


class PoolingOutput(Struct, array_like=True):
    """Holds arrays as bytes, so that encoding them has no per-token cost."""

    values: bytes = b""  # float32: the embedding, or [token, its logprob and then the top logprobs].
    ids: bytes = b""  # int32: [token, its rank and then the top token ids].
