"""Quantized checkpoint formats, and quantization at load time."""
