"""Takes activations from a running torch model."""
