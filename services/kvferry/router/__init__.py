"""KV-aware routing: the prefix index, worker selection and request migration."""
