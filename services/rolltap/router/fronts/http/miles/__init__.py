"""Miles's session routes."""
