"""What the router and the worker both read from a model's files."""
