"""Miles's dialect: the routes of its session server."""
