"""The worker process: it receives requests, loads their KV, runs the engine and sends the outputs."""
