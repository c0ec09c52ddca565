"""The hooks of one model that a probe can read, and those that an edit can change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rolltap._wire.errors import invalid
from rolltap._wire.hooks import Site, site_text
from rolltap._wire.shared_tensors import SharedArray
from rolltap.tap._edits import RowEdit
from rolltap.tap._intercept import Place, intercept
from rolltap.tap._points import Point
from rolltap.tap._probes import RowProbe
from rolltap.tap._sites import Sites, trial_inputs
from rolltap.v1.worker_pb2 import Hook

# These read a tensor's attributes, and not its values.
_INSPECTIONS = {"__get__", "size", "dim", "numel", "is_floating_point"}


class RowHooks:
    """It takes two small trial passes. Raises LookupError if the model's layers cannot be identified."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.sites = Sites(model, paths=True)
        widths = self.sites.widths
        places = {site: Place.of(point) for site in widths if (point := self.sites[site]).editable}
        uses = _Uses()
        with ExitStack() as stack:
            for place in dict.fromkeys(places.values()):
                stack.enter_context(intercept(place, partial(uses.note, place)))
            with trial_inputs(model) as inputs, uses:
                uses.read(model(**inputs))
        self.probe_hooks = _hooks(widths, widths)
        self.edit_hooks = _hooks((site for site, place in places.items() if place in uses.used), widths)
        self._same: dict[Site, Site] = {}
        for site, place in places.items():
            before = Site("resid_post", (site.layer or 0) - 1)
            if site.hook == "resid_pre" and before in places and uses.tensors[place] is uses.tensors[places[before]]:
                self._same[site] = before

    def edit_point(self, site: Site) -> Point:
        """Where to make an edit. A layer's input is edited as the output of the layer before, so that both agree."""
        return self.sites[self._same.get(site, site)]

    def check_widths(self, edits: Sequence[RowEdit], probes: Sequence[RowProbe]) -> None:
        """Checks each layer, since a `Hook` has no width if its layers differ."""
        for edit in edits:
            self._check_width(edit.site, edit.change.array, "edits")
        for probe in probes:
            self._check_width(probe.site, probe.weight, "outputs.readouts")

    def _check_width(self, site: Site, array: SharedArray | None, field: str) -> None:
        if array and (given := array.values.shape[-1]) != (width := self.sites.widths[site]):
            raise invalid(field, f"an array's width is {given}, and a row of {site_text(site)} has {width} values")


class _Uses(TorchFunctionMode):
    """Finds the places whose tensor the pass reads afterwards. A router may return logits that nothing reads."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Place, Tensor] = {}
        self.used: set[Place] = set()
        self._unread: dict[int, list[Place]] = defaultdict(list)  # by the tensor's id

    def note(self, place: Place, tensor: Tensor) -> Tensor:
        self.tensors[place] = tensor
        self._unread[id(tensor)].append(place)
        return tensor

    def read(self, values: object) -> None:
        for value in tree_leaves(values):
            self.used.update(self._unread.pop(id(value), ()))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") not in _INSPECTIONS:
            self.read((args, kwargs))
        return func(*args, **kwargs or {})


def _hooks(sites: Iterable[Site], widths: Mapping[Site, int]) -> list[Hook]:
    found: dict[str, Hook] = {}
    for site in sites:
        hook = found.setdefault(site.hook, Hook(name=site.hook, width=widths[site]))
        if hook.width != widths[site]:
            hook.width = 0
        if site.layer is not None:
            hook.layers.append(site.layer)
    return [*found.values()]
