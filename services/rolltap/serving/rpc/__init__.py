"""gRPC handlers, and the checks that every request passes through."""
