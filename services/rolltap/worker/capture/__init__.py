"""Turns a step's rows and their token ranges into writes for the telemetry service."""
