"""The step loop, which connects the scheduler, the executor, sampling and speculative decoding."""
