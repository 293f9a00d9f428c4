"""Sequences whose KV exceeds device memory and is streamed from the offload tiers."""
