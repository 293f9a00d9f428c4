"""Metrics, traces and usage records."""
