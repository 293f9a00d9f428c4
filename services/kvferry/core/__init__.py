"""Configuration, messages, block hashes and RPC, shared by all processes. It does not import torch."""
