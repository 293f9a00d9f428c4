"""Static analysis of the Triton functions in `kvferry_kernels`."""

import ast
import importlib
import pkgutil
from functools import cache

import triton

import kvferry_kernels


def get_kernel_name(function):
    return f"{function.fn.__module__.removeprefix('kvferry_kernels.')}.{function.fn.__name__}"


def find_entry_kernels():
    """Return every Triton or Gluon function that no other one calls, and that must therefore be launched."""
    modules = pkgutil.walk_packages(kvferry_kernels.__path__, "kvferry_kernels.")
    names = (module.name for module in modules if "numba" not in module.name)
    functions = {
        value
        for name in names
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, triton.JITFunction) and value.fn.__module__ == name
    }
    return functions - {callee for function in functions for callee in _find_callees(function)}


@cache
def has_matrix_product(function):
    return (
        function.is_gluon()
        or "tl.dot(" in function.src
        or any(map(has_matrix_product, _find_callees(function)))
    )


def _find_callees(function):
    def resolve(node):
        if isinstance(node, ast.Attribute):
            return getattr(resolve(node.value), node.attr, None)
        return function.fn.__globals__.get(node.id) if isinstance(node, ast.Name) else None

    values = map(resolve, ast.walk(ast.parse(function.src)))
    return {value for value in values if isinstance(value, triton.JITFunction)} - {function}
