"""Connects trainers to a router. Each module needs only its own trainer, and uses only the public client."""
