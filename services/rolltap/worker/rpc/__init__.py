"""The worker's gRPC side: checks, limits, streams and draining."""
