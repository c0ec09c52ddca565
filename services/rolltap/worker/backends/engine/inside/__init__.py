"""Runs in each of the engine's model processes, around every forward pass."""
