"""Parallel compilation of Triton kernels. Serial compilation would dominate a cold start."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton


@contextmanager
def compile_only() -> Iterator[None]:
    """Make each launch only start its kernel's compilation, and wait for all compilations on exit."""
    original_run, pending = triton.JITFunction.run, set()

    def start_compiling(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        pending.add(original_run(function, *args, warmup=True, **kwargs))

    def build_launcher(kernel: Any) -> None:
        """Compile the C launcher module that Triton needs per signature and caches on disk."""
        kernel = kernel.result() if hasattr(kernel, "result") else kernel
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

    triton.JITFunction.run = start_compiling
    try:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
            with triton.AsyncCompileMode(executor):
                yield
            list(executor.map(build_launcher, pending))
    finally:
        triton.JITFunction.run = original_run
