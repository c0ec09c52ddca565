"""What the three services share: the gRPC server, access control, monitoring, request checks and the process's life."""
