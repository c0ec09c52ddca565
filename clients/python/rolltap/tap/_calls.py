"""Stands between a model and its callers: each call of generate(), or of forward() outside one, becomes a batch."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rolltap._wire.errors import invalid, unsupported
from rolltap.tap._batch import Batch, Prompts, cached_columns
from rolltap.tap._generation import Generation
from rolltap.v1.generation_pb2 import FINISH_REASON_ABORT, FINISH_REASON_UNSPECIFIED

_MARK = "_rolltap_tapped"

Method = Callable[..., Any]


def is_tapped(model: nn.Module) -> bool:
    return any(_MARK in vars(module) for module in model.modules())


class _Uncopyable:
    """A copy of a tapped model would keep the stand-ins, and so run the original's weights."""

    def __reduce__(self) -> NoReturn:
        raise invalid("model", "cannot be copied or pickled while it is tapped; do that outside the block")


class Calls:
    def __init__(self, begin: Callable[[Prompts], Batch]) -> None:
        self._begin = begin
        self._generation: Generation | None = None
        self._lock = threading.RLock()

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        """Shadows methods on the instance, so other models of the class are untouched."""
        stand_ins = {
            "forward": self._forward,
            "generate": self._generate,
            "_get_logits_processor": self._logits_processors,
            "_get_stopping_criteria": self._stopping_criteria,
        }
        with ExitStack() as undo:
            for module in model.modules():
                undo.enter_context(_shadowed(module, _MARK, _Uncopyable()))
            for name, stand_in in stand_ins.items():
                if hasattr(model, name):
                    undo.enter_context(_shadowed(model, name, self._wrap(getattr(model, name), stand_in)))
            yield
            with self._lock:  # a streaming generate() may still be ending in its thread
                pass

    def _wrap(self, method: Method, stand_in: Method) -> Method:
        """The stand-in gets the method, and every argument by name. generate() reads forward()'s signature."""
        parameters = inspect.signature(method).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > len(names):
                raise TypeError(f"at most {len(names)} arguments can be given by position, not {len(args)}")
            if not self._lock.acquire(blocking=False):
                raise invalid("model", "is running in another thread, and a tap follows one call at a time")
            try:
                return stand_in(method, dict(**dict(zip(names, args, strict=False)), **kwargs))
            finally:
                self._lock.release()

        return torch.compiler.disable(call)  # type: ignore[no-any-return]

    def _forward(self, forward: Method, inputs: dict[str, Any]) -> Any:
        if inputs.get("inputs_embeds") is not None:
            raise unsupported("inputs_embeds", "a request is stored with its token ids, so pass input_ids")
        input_ids = inputs.get("input_ids")
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
            raise invalid("input_ids", "must be a tensor of [batch, tokens]")
        if self._generation:
            return self._generation.run(forward, inputs)
        past = cached_columns(inputs)
        batch = self._begin(Prompts.of(input_ids, past + input_ids.shape[1], inputs))
        try:
            output = batch.run(forward, inputs, past)
            batch.finish_all(FINISH_REASON_UNSPECIFIED)
        finally:
            batch.finish_all(FINISH_REASON_ABORT)
        return output

    def _generate(self, generate: Method, arguments: dict[str, Any]) -> Any:
        if self._generation:
            raise unsupported("generate", "was called inside itself, as token_healing does")
        self._generation = generation = Generation(arguments, self._begin)
        try:
            return generate(**arguments)
        finally:
            self._generation = None
            generation.end()

    def _logits_processors(self, build: Method, arguments: dict[str, Any]) -> Any:
        return self._under_way().logits_processors(build, **arguments)

    def _stopping_criteria(self, build: Method, arguments: dict[str, Any]) -> Any:
        return self._under_way().stopping_criteria(build(**arguments))

    def _under_way(self) -> Generation:
        if not self._generation:
            raise unsupported("generate", "was looked up before the tap began; write model.generate inside the block")
        return self._generation


@contextmanager
def _shadowed(target: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}  # accelerate sets a forward of its own
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
