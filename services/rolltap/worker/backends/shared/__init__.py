"""What every backend has in common: the life of a rollout, sampling, and chunks."""
