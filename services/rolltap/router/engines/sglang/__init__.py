"""The adapter for a stock SGLang server."""
