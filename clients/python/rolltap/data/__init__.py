"""Streams stored activations to a torch DataLoader. It needs torch, but not transformers."""

from rolltap.data._dataset import ActivationBatch, ActivationDataset

__all__ = ["ActivationBatch", "ActivationDataset"]
