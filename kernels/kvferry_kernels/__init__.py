"""The engine's tensor operations, with one package for each operation and one module for each back end."""

import os

# The Triton kernels are tuned with fused multiply-add. Triton 3.9 warns that this default is going to change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
