"""rolltap's own decode loop, on an unmodified transformers model."""
