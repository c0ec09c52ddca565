"""Fetching series and listing requests."""
