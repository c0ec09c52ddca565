"""Serves a Hugging Face causal model: continuous batching, exact logprobs and activation capture."""
