"""What the adapters for HTTP servers share."""
