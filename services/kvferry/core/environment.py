"""Environment variables that affect the start-up of memory servers and workers. "1" enables each."""

CPU_FALLBACK_VARIABLE = "KVFERRY_ALLOW_CPU_FALLBACK"  # For Ray nodes whose GPUs are only resource labels.
STAGING_VARIABLE = "KVFERRY_STAGE_TRANSFERS"  # Read from peers through a worker-allocated staging buffer.
