"""The router's four gRPC services."""
