"""Where each of a request's `engine_options` goes, or why it is refused."""
