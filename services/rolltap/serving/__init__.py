"""What the services share: the gRPC and HTTP servers, access control, monitoring, checks and the process's life."""
