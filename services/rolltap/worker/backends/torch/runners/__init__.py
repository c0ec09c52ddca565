"""The two ways to run a forward pass: packed, or on each sequence's own cache."""
