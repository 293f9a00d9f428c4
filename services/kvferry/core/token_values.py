"""A compact mapping from token ids to numbers."""

from collections.abc import Iterator, Mapping

import numpy as np
import numpy.typing as npt


class TokenValues(Mapping[int, float]):
    """Immutable, at 8 bytes per entry where a dict takes about 100. `token_ids` is sorted and unique."""

    def __init__(self, token_ids: npt.NDArray[np.int32], numbers: npt.NDArray[np.float32]) -> None:
        self.token_ids = token_ids
        self.numbers = numbers

    @classmethod
    def from_mapping(cls, mapping: Mapping[int, float]) -> "TokenValues":
        if isinstance(mapping, TokenValues):
            return mapping
        token_ids = np.fromiter(mapping, np.int32, len(mapping))
        order = token_ids.argsort()
        return cls(token_ids[order], np.fromiter(mapping.values(), np.float32, len(mapping))[order])

    @classmethod
    def from_bytes(cls, data: bytes) -> "TokenValues":
        token_ids, numbers = np.frombuffer(data, np.int32).reshape(2, -1)
        return cls(token_ids, numbers.view(np.float32))

    def to_bytes(self) -> bytes:
        return self.token_ids.tobytes() + self.numbers.tobytes()

    def __getitem__(self, token_id: int) -> float:
        # With a Python int as the key, NumPy would convert the whole array to int64.
        index = self.token_ids.searchsorted(np.int32(token_id))
        if index == len(self) or self.token_ids[index] != token_id:
            raise KeyError(token_id)
        return float(self.numbers[index])

    def __iter__(self) -> Iterator[int]:
        return map(int, self.token_ids)

    def __len__(self) -> int:
        return len(self.token_ids)
