"""Streams stored activations to a torch DataLoader. It needs torch, but not transformers."""

from rolltap.data._batch import ActivationBatch
from rolltap.data._dataset import ActivationDataset
from rolltap.data._forks import keep_grpc_out_of_forks

__all__ = ["ActivationBatch", "ActivationDataset"]

keep_grpc_out_of_forks()
