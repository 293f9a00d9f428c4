"""The process that owns a device's weights and KV cache memory."""
