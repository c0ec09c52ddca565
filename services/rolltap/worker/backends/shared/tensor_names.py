"""The other names under which trainers hold a model's tensors, and a `Staging` that takes them.

A name may have a wrapper's prefix, or be the checkpoint's where transformers renames a tensor or fuses a layer's
experts. transformers' own tables say how, so this holds for every model that it loads.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rolltap._wire.errors import invalid
from rolltap._wire.module_names import unwrapped
from rolltap.worker.backends.shared.weights import Staging, check_name_and_shape, some_names


class Piece(NamedTuple):
    """A checkpoint's tensor that transformers converts, such as one expert's matrix."""

    whole: str  # the name in the state_dict
    pattern: str  # its converter's name for it
    shape: list[int]


class TensorNames:
    def __init__(self, model: Any, skipped: Collection[str] = ()) -> None:
        """`model` may be on the meta device. `skipped` names tensors to pass over, beyond its class's list."""
        self._model = copy.copy(model)
        self._model._weight_conversions = None  # which would hold only those that its own checkpoint needed
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._own = {name: value.to("meta") for name, value in model.state_dict().items()}
        self._skipped = skipped
        self._skipped_patterns = model._keys_to_ignore_on_load_unexpected or ()

    @cached_property
    def pieces(self) -> Mapping[str, Piece]:
        pieces = {}
        for saved, value in revert_weight_conversion(self._model, dict(self._own)).items():
            whole, pattern = rename_source_key(saved, self._renamings, self._converters)
            if pattern and (name := self._renamed(saved)) not in self._own:
                pieces[name] = Piece(whole, pattern, list(value.shape))
        return pieces

    @cached_property
    def piece_names(self) -> Mapping[str, list[str]]:
        """The pieces of each converted tensor, in the order in which transformers joins them."""
        names = defaultdict(list)
        for name in sorted(self.pieces, key=dot_natural_key):
            names[self.pieces[name].whole].append(name)
        return names

    def find(self, name: str) -> str | None:
        """Returns a name in the state_dict or in `pieces`."""
        if name in self._own:
            return name
        renamed = self._renamed(bare := unwrapped(name))
        spellings = (bare, renamed, f"{self._model.base_model_prefix}.{renamed}")
        return next((each for each in spellings if each in self._own or each in self.pieces), None)

    def is_skipped(self, name: str) -> bool:
        """Whether loading passes over this tensor, such as a vision tower's or a draft head's."""
        return any(
            each in self._skipped or any(re.search(pattern, each) for pattern in self._skipped_patterns)
            for each in (unwrapped(name), self._renamed(unwrapped(name)))
        )

    def join(self, whole: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts all the pieces of `whole` to entries of the state_dict."""
        names = self.piece_names[whole]
        pattern = self.pieces[names[0]].pattern
        converter: Any = copy.deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
        for name in names:
            converter.add_tensor(whole, name, self.pieces[name].pattern, values[name])
        joined = converter.convert(whole, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in joined.items()}

    def _renamed(self, name: str) -> str:
        return str(rename_source_key(name, self._renamings, [])[0])


class Translating:
    """A `Staging` in front of one that takes the names in `known`. Without `names`, it only removes wrappers."""

    def __init__(self, staging: Staging, known: Container[str], names: TensorNames | None, field: str) -> None:
        self._staging, self._known, self._names, self._field = staging, known, names, field
        self._given: set[str] = set()  # pieces
        self._waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)  # the pieces of each unfinished tensor

    def check(self, name: str, shape: Sequence[int]) -> None:
        own, piece = self._translate(name)
        if own and piece:
            check_name_and_shape(self._field, own, shape, piece.shape, self._given)
        elif own is not None:
            self._staging.check(own, shape)

    def add(self, name: str, value: Tensor) -> None:
        own, piece = self._translate(name)
        if own and piece and self._names:
            self.check(name, value.shape)
            if not value.is_floating_point():  # joining would cast it
                raise invalid(self._field, f"{name!r} is {value.dtype}, and the model's is floating-point")
            self._given.add(own)
            self._waiting[piece.whole][own] = value
            if len(self._waiting[piece.whole]) == len(self._names.piece_names[piece.whole]):
                for whole, joined in self._names.join(piece.whole, self._waiting.pop(piece.whole)).items():
                    self._staging.add(whole, joined)
        elif own is not None:
            self._staging.add(own, value)

    def check_whole(self) -> None:
        names = self._names.piece_names if self._names and self._waiting else {}
        if missing := [name for whole in self._waiting for name in names[whole] if name not in self._given]:
            raise invalid(self._field, f"{some_names(missing)} is missing")
        self._staging.check_whole()

    def _translate(self, name: str) -> tuple[str | None, Piece | None]:
        """Returns no name for a tensor to skip. An unknown name stays as it is, for the staging to refuse."""
        if own := next((each for each in (name, unwrapped(name)) if each in self._known), None):
            return own, None
        if not self._names:
            return name, None
        if own := self._names.find(name):
            return own, None if own in self._known else self._names.pieces.get(own)
        return None if self._names.is_skipped(name) else name, None
