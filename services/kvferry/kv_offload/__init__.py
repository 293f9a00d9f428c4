"""The host and disk tiers of the KV cache, with their server and client."""
