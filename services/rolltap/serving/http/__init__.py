"""What the router's HTTP front and the UI share."""
