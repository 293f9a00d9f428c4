"""Operations that write, verify or transform the KV cache."""
