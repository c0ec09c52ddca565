"""What clients and services must agree on: tensors, chunks, errors and sizes. Not a public API."""
