"""HTTP and gRPC adapters over one request type and one event stream."""
