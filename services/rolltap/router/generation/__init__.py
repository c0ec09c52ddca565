"""Runs a checked request on the fleet, and turns the workers' replies into its chunks."""
