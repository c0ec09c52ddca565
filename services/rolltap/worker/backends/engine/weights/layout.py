"""Relates the names in a trainer's state_dict to those in the checkpoint, which are what an engine loads.

They differ where transformers ties two tensors, fuses a layer's experts, or adds a prefix.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rolltap.worker.backends.engine.weights.files import Checkpoint, Header
from rolltap.worker.backends.shared.tensor_names import TensorNames

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """A name under which an update may give a tensor."""

    shape: list[int]
    targets: tuple[str, ...]  # the checkpoint's tensors that it fills
    converted: bool = False  # whether transformers must cut or rearrange it; otherwise each target is a copy
    tied: bool = False  # whether an update may also give it under another name


class Layout:
    def __init__(self, headers: Mapping[str, Header], model_config: Any, trust_remote_code: bool) -> None:
        self.headers = headers
        self.sources = {name: Source(header.shape, (name,)) for name, header in headers.items()}
        # Tensors that transformers does not load for text, such as a draft head's. An update may leave them out.
        self.optional: set[str] = set()
        self.buffers: set[str] = set()
        self.names: TensorNames | None = None
        self.absent: list[str] = []  # the model's weights that the checkpoint lacks
        if getattr(model_config, "quantization_config", None):
            return  # only the checkpoint says which scales it has
        try:
            with torch.device("meta"):
                self._model = transformers.AutoModelForCausalLM.from_config(
                    model_config, trust_remote_code=trust_remote_code
                )
        except Exception as failure:
            log.info("transformers cannot build this model (%r), so updates must use the checkpoint's names", failure)
            return
        names = self.names = TensorNames(self._model)
        self._headers_by_name = {names.find(name): name for name in headers}
        self._add_state_dict()

    def convert(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors that `value` fills, each in memory of its own."""
        source = self.sources[name]
        if source.converted:
            parts = self._saved(name, value)
            return {target: parts[target].clone(memory_format=torch.contiguous_format) for target in source.targets}
        return {target: value.clone() if index else value for index, target in enumerate(source.targets)}

    def used_tensors(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        """The tensors that a peer needs. Every backend takes the checkpoint's names."""
        return ((name, checkpoint.tensor(name)) for name in self.headers if name not in self.optional)

    def _add_state_dict(self) -> None:
        ties: dict[Tensor, list[str]] = defaultdict(list)
        for name, value in self._model.state_dict(keep_vars=True).items():
            ties[value].append(name)
        used: set[str] = set()
        whole, absent = True, []
        for value, names in ties.items():
            saved = {name: self._saved(name, value.detach()) for name in names}
            targets = tuple(target for each in saved.values() for target in each if target in self.headers)
            shapes = {target: list(part.shape) for each in saved.values() for target, part in each.items()}
            if isinstance(value, nn.Parameter) and len(targets) < (len(shapes) if len(names) == 1 else 1):
                absent.append(next(name for name in shapes if name not in self.headers))
            if not targets or any(self.headers[target].shape != shapes[target] for target in targets):
                whole = False
                continue
            used.update(targets)
            self.buffers.update(() if isinstance(value, nn.Parameter) else targets)
            if len(names) > 1:
                self.sources |= dict.fromkeys([*names, *targets], Source(list(value.shape), targets, tied=True))
            elif names[0] not in self.headers:
                self.sources[names[0]] = Source(list(value.shape), targets, converted=True)
        if whole:
            self.optional = self.headers.keys() - used
        if used == self.headers.keys():  # otherwise a tensor that seems absent may be there under another name
            self.absent = absent

    def _saved(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """The tensors that `save_pretrained` writes for one entry of the state_dict."""
        if name in self.headers:
            return {name: value}
        assert self.names is not None
        saved: dict[str, Tensor] = revert_weight_conversion(self._model, {name: value})
        return {self._headers_by_name.get(self.names.find(key) or key, key): each for key, each in saved.items()}
