"""Checks new weights against the served checkpoint, and keeps them as files that an engine can load."""
