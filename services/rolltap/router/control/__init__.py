"""Calls that change the fleet: its members, pauses, sleeps, weights and adapters."""
