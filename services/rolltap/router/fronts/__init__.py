"""Fronts translate between a protocol and the core, and do nothing else."""
