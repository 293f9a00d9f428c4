"""Capture and replay of CUDA graphs, for the target model and for a draft model."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable

import torch

from kvferry_kernels.triton_utils.precompile import compile_only

# A step is padded to one of these token counts. Larger steps hide their launch overhead without a graph.
_CUDA_GRAPH_SIZES = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 64), *range(1024, 2049, 128)]


def get_cuda_graph_sizes(max_num_tokens: int) -> list[int]:
    return [size for size in _CUDA_GRAPH_SIZES if size <= max_num_tokens]


class CudaGraphCache:
    """The graphs of one model. `sizes` are the padded token counts, in ascending order, or empty on a CPU."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def get_padded_size(self, num_tokens: int) -> int:
        index = bisect_left(self.sizes, num_tokens)
        return self.sizes[index] if index < len(self.sizes) else num_tokens

    def try_replay(self, key: Hashable) -> bool:
        """Replay the graph of `key`. Return False if none was captured."""
        if graph := self._graphs and self._graphs.get(key):
            graph.replay()
            return True
        return False

    def capture(
        self,
        upload_inputs: Callable[[], None],
        warm_up: Callable[[], None],
        steps: Iterable[tuple[Hashable, Callable[[], None]]],
    ) -> None:
        """Capture each of `steps` under its key, in one memory pool, and synchronize the device.

        `warm_up` runs first, to compile the kernels and let cuBLAS allocate its workspace outside a capture.
        """
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            upload_inputs()
            with compile_only():
                warm_up()
            for key, run_step in steps:
                graph = self._graphs[key] = torch.cuda.CUDAGraph()
                graph.capture_begin(memory_pool, capture_error_mode="relaxed")
                run_step()
                graph.capture_end()
        torch.cuda.synchronize()
