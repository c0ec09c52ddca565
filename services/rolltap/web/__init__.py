"""`rolltap ui`: read-only pages about runs. It reads the telemetry service through the public client."""
