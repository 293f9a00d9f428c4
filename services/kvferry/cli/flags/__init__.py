"""The flag groups of `kvferry serve`, and their conversion to configuration objects."""
