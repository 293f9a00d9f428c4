"""The gRPC adapter: `kvferry.v1` over the same service as the HTTP APIs."""
