"""Sequences and their scheduling. This package uses no tensors."""
