"""Reading a checkpoint's configuration and tensors."""
