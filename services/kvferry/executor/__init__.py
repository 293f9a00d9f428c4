"""Running the model and the sampler for one scheduler step."""
