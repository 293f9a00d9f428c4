"""Multi-head latent attention and its sparse indexer."""
