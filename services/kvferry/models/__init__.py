"""Model families, their registry, and the loading of their weights."""
