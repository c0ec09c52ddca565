"""`rolltap generate`."""
