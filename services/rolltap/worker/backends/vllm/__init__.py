"""Runs vLLM behind the worker, through its worker extension."""
