"""Fronts translate between a protocol and the generator, and do nothing else."""
