"""Verified KV transfers over NIXL."""
