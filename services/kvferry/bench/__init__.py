"""A load generator for agent traffic, against any OpenAI-compatible server or over gRPC."""
