"""Stands between a model and its callers: each call of generate(), or of forward() outside one, becomes a batch.

A forward() of an inner model, such as `model.model`, is a batch too, unless it is part of the outer model's pass.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from rolltap._wire.errors import invalid, unsupported
from rolltap.tap._batch import Batch, Prompts, cached_columns
from rolltap.tap._generation import Generation
from rolltap.tap._points import argument_names
from rolltap.tap._readouts_and_edits import ReadoutsAndEdits, checkpointing_refusal
from rolltap.tap._sites import layers_of
from rolltap.v1.generation_pb2 import FINISH_REASON_ABORT, FINISH_REASON_UNSPECIFIED

_MARK = "_rolltap_tapped"

Method = Callable[..., Any]


def is_tapped(model: nn.Module) -> bool:
    return any(_MARK in vars(module) for module in model.modules())


class _Uncopyable:
    """Makes copying a tapped model fail. A copy would keep the wrapped methods, and so run the original's weights."""

    def __reduce__(self) -> NoReturn:
        raise invalid("model", "cannot be copied or pickled while it is tapped; do that outside the block")


class Calls:
    def __init__(self, begin: Callable[[Prompts], Batch], asked: ReadoutsAndEdits) -> None:
        self._begin = begin
        self._asked = asked
        self._generation: Generation | None = None
        self._lock = threading.RLock()
        self._entered: set[Method] | None = None  # during a pass, the forward() of each model that it has run
        self._logits_check = ExitStack()  # holds the hook that `_check_hooks_on` added after the latest pass

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        """Wraps the model's methods on the instance, so that other models of its class are untouched."""
        stand_ins: dict[str, Method] = {
            "forward": partial(self._outer_forward, model),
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
            layers = layers_of(model)
            for inner in _inner_models(model, layers):
                undo.enter_context(_shadowed(inner, "forward", self._wrap_inner(inner.forward)))
            for layer in dict.fromkeys(layers):
                undo.enter_context(_shadowed(layer, "forward", self._guard(layer.forward)))
            undo.enter_context(self._logits_check)
            yield
            with self._lock:  # a streaming generate() may still be ending in its thread
                pass

    def _wrap(self, method: Method, stand_in: Method) -> Method:
        """Returns a method that calls `stand_in` with `method` and every argument by name.

        The result keeps the signature of `method`, which generate() inspects.
        """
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

    def _wrap_inner(self, forward: Method) -> Method:
        def stand_in(method: Method, inputs: dict[str, Any]) -> Any:
            # The outer pass calls each inner model once, so a second call comes from a user's hook.
            if self._entered is not None and method not in self._entered:
                self._entered.add(method)
                return method(**inputs)
            return method(**inputs) if _is_backward() else self._forward(method, inputs)[0]

        return self._wrap(forward, stand_in)

    def _guard(self, forward: Method) -> Method:
        """Refuses to run a layer outside a pass, where nothing would be stored."""

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._entered is None and not _is_backward():
                problem = "a layer was called by itself, so its rows have no token ids; call the model with input_ids"
                raise unsupported("model", problem)
            if self._asked.edits and _is_backward():
                raise checkpointing_refusal()
            return forward(*args, **kwargs)

        return torch.compiler.disable(call)  # type: ignore[no-any-return]

    def _outer_forward(self, model: nn.Module, forward: Method, inputs: dict[str, Any]) -> Any:
        self._logits_check.close()
        output, took_logits = self._forward(forward, inputs)
        if took_logits and model._forward_hooks:
            self._check_hooks_on(model, output)
        return output

    def _check_hooks_on(self, model: nn.Module, output: Any) -> None:
        """Checks that a user's hook on the model itself leaves the logits alone.

        Such a hook runs after forward() has returned, when final_logits has already been taken.
        """
        taken = _logits(output).detach().clone()

        def check(_model: nn.Module, _args: Any, hooked: Any) -> None:
            self._logits_check.close()
            logits = _logits(hooked)
            if logits.shape != taken.shape or not logits.to(taken).allclose(taken, 0, 0, equal_nan=True):
                problem = "a forward hook on the model changed the logits after final_logits was taken"
                raise unsupported("model", f"{problem}; put the hook on the output head")

        self._logits_check.enter_context(model.register_forward_hook(check))

    def _forward(self, forward: Method, inputs: dict[str, Any]) -> tuple[Any, bool]:
        """Returns the output, and whether the capture has final_logits."""
        outer, self._entered = self._entered, {forward}
        try:
            return self._run(forward, inputs)
        finally:
            self._entered = outer

    def _run(self, forward: Method, inputs: dict[str, Any]) -> tuple[Any, bool]:
        if inputs.get("inputs_embeds") is not None:
            raise unsupported("inputs_embeds", "a request is stored with its token ids, so pass input_ids")
        input_ids = inputs.get("input_ids")
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
            raise invalid("input_ids", "must be a tensor of [batch, tokens]")
        if self._generation:
            return self._generation.run(forward, inputs), self._generation.takes_logits
        past = cached_columns(inputs)
        batch = self._begin(Prompts.of(input_ids, past + input_ids.shape[1], inputs))
        try:
            output = batch.run(forward, inputs, past)
            batch.finish_all(FINISH_REASON_UNSPECIFIED)
        finally:
            batch.finish_all(FINISH_REASON_ABORT)
        return output, batch.takes_logits

    def _generate(self, generate: Method, arguments: dict[str, Any]) -> Any:
        if self._generation:
            raise unsupported("generate", "was called inside itself, as token_healing does")
        self._generation = generation = Generation(arguments, self._begin, self._asked.entropy)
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


def _inner_models(model: nn.Module, layers: nn.ModuleList) -> Iterator[nn.Module]:
    """The modules between the model and its layers that take token ids."""
    path = next(path for path, module in model.named_modules() if module is layers).split(".")
    between = (model.get_submodule(".".join(path[:end])) for end in range(1, len(path)))
    return (module for module in between if "input_ids" in argument_names(module))


def _is_backward() -> bool:
    """Gradient checkpointing repeats parts of a pass during backward()."""
    return bool(ModuleTracker().is_bw)


def _logits(output: Any) -> Tensor:
    """In a tuple, the logits come after the loss."""
    values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    return next((each for each in values if isinstance(each, Tensor) and each.ndim == 3), torch.empty(0))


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
