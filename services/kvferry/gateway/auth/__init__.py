"""API keys, tenants and access control."""
