"""What the three services share: the gRPC server, request checks, logs and the worker stream's framing."""
