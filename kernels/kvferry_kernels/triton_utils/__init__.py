"""Launch settings and building blocks that the Triton kernels share."""
