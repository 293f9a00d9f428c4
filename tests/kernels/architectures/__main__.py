"""Compile the kernels for one architecture, and print a JSON report of the resources that they need.

python -m tests.kernels.architectures sm_86 [--all-binaries]

TRITON_INTERPRET must be unset.
"""

import argparse
import json
from collections import defaultdict

from tests.kernels.architectures.compiler import OfflineCompiler
from tests.kernels.architectures.deployments import DEPLOYMENTS
from tests.kernels.architectures.inventory import find_entry_kernels, get_kernel_name, has_matrix_product
from tests.kernels.architectures.limits import ARCHITECTURES
from tests.kernels.architectures.recording import run_deployment, simulate_device
from tests.kernels.architectures.selection import select_variants


def record_launches(architecture, compiler, deployments):
    """Return, per kernel, the first deployment that launches each variant, and the distinct grids."""
    origins, grids = defaultdict(dict), defaultdict(set)

    def add_launch(kernel, grid, args, kwargs):
        origins[kernel].setdefault(compiler.specialize(kernel, args, kwargs), deployment)
        grids[kernel].add(grid)

    with simulate_device(architecture, add_launch):
        for deployment in deployments:
            run_deployment(deployment)
    return origins, grids


def compile_kernel(compiler, kernel, origins, all_binaries):
    """Yield a report for each selected variant. The earliest one, or all, also go through ptxas."""
    selected = select_variants(origins, has_matrix_product(kernel))
    for index, variant in enumerate(variant for variant in origins if variant in selected):
        compile_variant = (
            compiler.compile_binary if all_binaries or not index else compiler.allocate_resources
        )
        description = f"{get_kernel_name(kernel)} for {origins[variant]}: {variant.get_constants()}"
        try:
            resources = compile_variant(variant)
        except Exception as error:
            error.add_note(f"while compiling {description}")
            raise
        yield {"description": description, **resources._asdict()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--all-binaries", action="store_true", help="run ptxas on every selected variant")
    arguments = parser.parse_args()
    architecture = ARCHITECTURES[arguments.architecture]
    compiler = OfflineCompiler(architecture.capability)
    origins, grids = record_launches(architecture, compiler, DEPLOYMENTS)
    report = {
        get_kernel_name(kernel): {
            "grids": sorted(grids[kernel]),
            "variants": list(compile_kernel(compiler, kernel, origins[kernel], arguments.all_binaries)),
        }
        for kernel in sorted(find_entry_kernels() | origins.keys(), key=get_kernel_name)
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
