"""Talking to ClickHouse, embedded or on a server."""
