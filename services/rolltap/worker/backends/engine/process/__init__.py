"""The process that the worker starts for an engine, and the connection between the two."""
