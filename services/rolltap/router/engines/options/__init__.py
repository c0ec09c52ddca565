"""Decides where in an engine's request each of the `engine_options` goes, or why it is refused."""
