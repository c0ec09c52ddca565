"""Runs in each of vLLM's ranks."""
