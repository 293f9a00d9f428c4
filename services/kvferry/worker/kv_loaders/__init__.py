"""The sources from which a worker loads a sequence's KV."""
