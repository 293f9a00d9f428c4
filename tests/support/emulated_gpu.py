"""Runs the GPU code paths on a CPU, with Triton's interpreter and emulated CUDA graphs.

A replay repeats the captured calls on the captured tensors, as a CUDA graph does. It therefore exposes
captured constants, reallocated buffers, and padding that writes to a block. During a capture, any operation
that would synchronize with a real device raises.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import MagicMock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_SYNCHRONIZING_OPS = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "unique",
    "bincount",
    "equal",
    "lift_fresh",
)


class EmulatedCudaGraph(TorchDispatchMode):
    recording = None
    num_replays = 0

    def capture_begin(self, *_, **__):
        EmulatedCudaGraph.recording, self.calls = self, []
        self.__enter__()

    def capture_end(self):
        EmulatedCudaGraph.recording = None
        self.__exit__(None, None, None)

    def replay(self):
        EmulatedCudaGraph.num_replays += 1
        for call in self.calls:
            call()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _SYNCHRONIZING_OPS, f"{name} cannot be recorded in a graph"
        call = partial(function, *args, **kwargs or {})
        result = call()
        if "empty" in name:
            self.calls.append(partial(_fill_with_nan, result))
        elif function._schema.is_mutable:
            self.calls.append(call)
        elif not function.is_view:
            self.calls.append(lambda: list(map(torch.Tensor.copy_, tree_leaves(result), tree_leaves(call()))))
        return result


def _fill_with_nan(tensor):
    if tensor.is_floating_point():
        tensor.fill_(float("nan"))


@contextmanager
def emulate_gpu():
    """Make tensors report that they are on a GPU. Run reference models outside this context."""
    run, factories = InterpretedFunction.run, {name: getattr(torch, name) for name in ("empty", "zeros")}

    def launch(kernel, *args, **kwargs):
        call = partial(run, kernel, *args, **kwargs)
        if EmulatedCudaGraph.recording:
            EmulatedCudaGraph.recording.calls.append(call)
        else:
            with _disable_current_modes():
                call()

    def ignore_pin_memory(factory):
        return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)

    cuda = dict.fromkeys(("graph_pool_handle", "Stream", "current_stream", "synchronize"), MagicMock())
    tensors = {"is_cuda": True, "is_cpu": False, "pin_memory": lambda self: self.clone()}
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(torch.cuda, CUDAGraph=EmulatedCudaGraph, stream=nullcontext, **cuda)
        )
        stack.enter_context(patch.multiple(torch.Tensor, **tensors))
        stack.enter_context(
            patch.multiple(torch, **{name: ignore_pin_memory(each) for name, each in factories.items()})
        )
        stack.enter_context(patch.object(InterpretedFunction, "run", launch))
        yield EmulatedCudaGraph
