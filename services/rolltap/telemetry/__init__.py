"""The telemetry service: stores activations and request records in ClickHouse, and reads them back whole."""
