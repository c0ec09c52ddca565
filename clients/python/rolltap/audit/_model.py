"""Runs the caller's model, and leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from google.protobuf.timestamp_pb2 import Timestamp
from torch import Tensor, nn

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.gather import Stream, Take
from rolltap._wire.hooks import Site
from rolltap.audit._noise import coarsest
from rolltap.tap._attention import Lens
from rolltap.tap._points import Point, argument_names
from rolltap.tap._recording import Recording, _Group, _Wanted

# Rows times vocabulary in one block of logits.
BLOCK_ELEMENTS = 1 << 23


@contextmanager
def borrowed(model: Any) -> Iterator[Any]:
    """Yields the Hugging Face model, out of any DDP or torch.compile wrapper, without dropout or gradients."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise invalid("model", f"must be a loaded Hugging Face causal model, not {type(model).__name__}")
    modes = [(module, module.training) for module in model.modules()]
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    try:
        for module, _ in modes:  # not eval(), which some adapters take as the sign to merge their weights
            module.training = False
        with torch.no_grad(), torch.random.fork_rng([*gpus]):
            yield model
    finally:
        for module, training in modes:
            module.training = training


def compute_dtype(model: Any) -> torch.dtype:
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1}
    if torch.is_autocast_enabled(model.device.type):
        dtypes.add(torch.get_autocast_dtype(model.device.type))
    if model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has as many digits as float16
    return coarsest(torch.float32, *dtypes)


class Watch(Recording):
    """Hands over each site's rows as the model makes them, and keeps none."""

    def __init__(
        self, points: Mapping[Site, Point], windows: Mapping[Site, range], see: Callable[[Site, Tensor], None]
    ) -> None:
        takes = []
        for window in dict.fromkeys(windows.values()):
            sites = tuple(site for site in windows if windows[site] == window)
            takes.append(Take(Stream("", "", Timestamp(), sites), 0, window, window.start, window))
        super().__init__(points, takes)
        self._see = see

    def _note(self, site: Site, group: _Group, rows: Tensor) -> None:
        super()._note(site, group, rows)
        self._see(site, group.values.pop(site))

    def _on_attention(self, looking: ExitStack, lens: Lens, takers: _Wanted, module: nn.Module, *_: Any) -> None:
        super()._on_attention(looking, lens, takers, module)
        for site, group in takers:
            if site in group.attention[0]:
                self._see(site, group.attention[0].pop(site))


class Head:
    """Gives logits a block of positions at a time.

    The pass over the whole sequence stops short of the output head. Each block then takes the place of the head's
    input in a pass over one token, so that whatever the model does after its head, such as a soft cap, is done too.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        if self._head is None:
            raise invalid("model", f"{type(model).__name__} has no output head; load it as a causal language model")
        self._hidden: Tensor | None = None  # [1, positions, hidden]
        self.block_rows = max(BLOCK_ELEMENTS // model.config.get_text_config().vocab_size, 1)

    def run(self, token_ids: Sequence[int], through: Callable[..., Any]) -> None:
        with self._head.register_forward_pre_hook(self._keep):
            through(self._model, **self._inputs(token_ids))
        if self._hidden is None or self._hidden.shape[:2] != (1, len(token_ids)):
            raise unsupported("model", "its output head did not get a row for each token")

    def blocks(self, positions: range) -> Iterator[tuple[range, Tensor]]:
        assert self._hidden is not None
        for offset in range(0, len(positions), self.block_rows):
            block = positions[offset : offset + self.block_rows]
            with self._head.register_forward_pre_hook(partial(_give, self._hidden[:, block.start : block.stop])):
                logits = self._model(**self._inputs([0])).logits[0]
            yield block, logits

    def _keep(self, _module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        self._hidden = args[0]
        return args[0][:, -1:]

    def _inputs(self, token_ids: Sequence[int]) -> dict[str, Any]:
        ids = torch.tensor([token_ids], device=self._model.device)
        inputs = {"input_ids": ids, "use_cache": False}
        if "attention_mask" in argument_names(self._model):
            inputs["attention_mask"] = torch.ones_like(ids)
        if "position_ids" in argument_names(self._model):
            inputs["position_ids"] = torch.arange(len(token_ids), device=ids.device)[None]
        return inputs


def _give(hidden: Tensor, *_: object) -> Tensor:
    return hidden
