"""Sessions: an append-only tree of turns, kept in the store, and the training samples that it gives."""
