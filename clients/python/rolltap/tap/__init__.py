"""Takes activations from a running Hugging Face model, and stores them by request and position."""

from rolltap.tap._tap import Taken, tap

__all__ = ["Taken", "tap"]
