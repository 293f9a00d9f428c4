"""Mixture-of-experts routing and grouped matrix multiplication."""
