"""Speculative decoding. A draft token is accepted only if the sampler selects it, so outputs never change."""
