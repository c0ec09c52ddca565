"""Which models the router serves: those of its flags, and those that callers add."""
