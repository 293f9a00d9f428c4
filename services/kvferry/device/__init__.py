"""Device events, uploads, shared memory, threads and energy counters."""
