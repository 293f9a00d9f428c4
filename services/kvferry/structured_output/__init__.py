"""Grammar compilation, token masks and reasoning limits."""
