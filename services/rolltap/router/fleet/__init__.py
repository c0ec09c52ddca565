"""The workers: who they are, which gets the next job, and calls to all of them."""
