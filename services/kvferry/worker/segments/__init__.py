"""Reuses the KV of shared segments after different prefixes (KVCOMM)."""
