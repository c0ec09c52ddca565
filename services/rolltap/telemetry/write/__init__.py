"""Storing and deleting rows and records."""
