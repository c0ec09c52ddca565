"""The adapter for a stock vLLM server."""
