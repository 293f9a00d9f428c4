"""The launch limits of each supported compute capability, from the CUDA programming guide."""

from typing import NamedTuple


class Architecture(NamedTuple):
    capability: tuple[int, int]
    shared_memory_bytes: int  # per thread block, with the opt-in that Triton requests
    multiprocessor_count: int  # of the GPU named beside it


ARCHITECTURES = {
    "sm_80": Architecture((8, 0), 166_912, 108),  # A100
    "sm_86": Architecture((8, 6), 101_376, 72),  # A10
    "sm_89": Architecture((8, 9), 101_376, 142),  # L40S
    "sm_90": Architecture((9, 0), 232_448, 132),  # H100
    "sm_100": Architecture((10, 0), 232_448, 148),  # B200
    "sm_120": Architecture((12, 0), 101_376, 170),  # RTX 5090
}
MAX_THREADS = 1024  # per thread block
MAX_TENSOR_MEMORY_COLUMNS = 512
MAX_GRID = (2**31 - 1, 65_535, 65_535)
