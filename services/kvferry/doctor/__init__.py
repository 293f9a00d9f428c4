"""Checks of a machine and its services, each with the way to fix what it finds."""
