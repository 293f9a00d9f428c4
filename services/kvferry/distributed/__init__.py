"""Process groups, and the sharding of tensors across ranks."""
