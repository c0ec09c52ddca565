"""The router's gRPC and HTTP interfaces. They only translate between a protocol and the layers below."""
