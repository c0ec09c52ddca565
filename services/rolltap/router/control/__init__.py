"""Calls that change the fleet: its members, pauses and weight updates."""
