"""KV cache blocks: allocation, prefix caching, eviction, memory layout and quotas."""
