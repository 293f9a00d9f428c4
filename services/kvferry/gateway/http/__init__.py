"""The HTTP APIs: thin adapters over `ChatService`."""
