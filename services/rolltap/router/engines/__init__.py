"""Adapters that make each kind of worker look the same to the fleet."""
