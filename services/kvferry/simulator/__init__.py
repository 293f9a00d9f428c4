"""Capacity planning: the real router and scheduler, run against a model of the hardware."""
