"""Stubs of the public gRPC API. The build generates them from `proto/kvferry/v1`."""
