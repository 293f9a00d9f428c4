"""Paged attention over shared prefixes."""
