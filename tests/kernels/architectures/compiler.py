"""Compilation of a recorded launch for an architecture, without a device."""

from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature


class Resources(NamedTuple):
    shared_memory_bytes: int
    tensor_memory_columns: int
    thread_count: int


class Variant(NamedTuple):
    """A kernel with the types, constants and options of one launch."""

    source: ASTSource
    options: object

    def get_constants(self):
        names = self.source.fn.arg_names
        return {names[index]: value for (index,), value in self.source.constants.items()}


class _AllocationFinished(Exception):
    pass


class OfflineCompiler:
    def __init__(self, capability):
        major, minor = capability
        self._target = GPUTarget("cuda", 10 * major + minor, 32)
        self._backend = make_backend(self._target)
        self._binders = {}
        self._variants = {}

    def specialize(self, kernel, args, kwargs):
        """Return the variant that `JITFunction.run` would compile for these arguments."""
        if kernel not in self._binders:
            self._binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, self._backend
            )
        arguments, specialization, launch_options = self._binders[kernel](*args, **kwargs)
        key = kernel, str(specialization), str(launch_options)
        if key not in self._variants:
            options, *types = kernel._pack_args(
                self._backend, kwargs, arguments, specialization, launch_options
            )
            source_class = GluonASTSource if kernel.is_gluon() else ASTSource
            self._variants[key] = Variant(source_class(kernel, *types), options)
        return self._variants[key]

    def compile_binary(self, variant):
        """Run every stage, including ptxas."""
        metadata = triton.compile(variant.source, self._target, vars(variant.options)).metadata
        return Resources(metadata.shared, metadata.tmem_size or 0, 32 * metadata.num_warps)

    def allocate_resources(self, variant):
        """Run `compile_binary`'s stages up to the lowering to LLVM, which takes most of the time."""
        (source, options), backend = variant, self._backend
        context, stages, metadata = ir.context(), {}, {}
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, source.language)
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(self._target, options, codegen, backend.get_module_map(), context)

        def finish_allocation(pass_manager, *_):
            pass_manager.run(module, "allocate_resources")
            raise _AllocationFinished

        with (
            patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", finish_allocation),
            suppress(_AllocationFinished),
        ):
            for run_stage in stages.values():
                module = run_stage(module, metadata)
        return Resources(
            module.get_int_attr("ttg.shared"),
            module.get_int_attr("ttg.tensor_memory_size") or 0,
            32 * (module.get_int_attr("ttg.total-num-warps") or options.num_warps),
        )
