"""Finds each token's probe values among those of a pass."""

from collections.abc import Sequence

from rolltap._wire.errors import RolltapError
from rolltap._wire.tensors import Array
from rolltap.worker.backends.engine.captured_rows import lacking_error
from rolltap.worker.backends.engine.messages import Probed


class PassReadouts:
    def __init__(self, groups: Sequence[Probed]) -> None:
        self.failures: dict[str, RolltapError] = {}  # by run id
        self._places: dict[str, tuple[Probed, int]] = {}  # the group, and what to add to a position for its row
        for group in groups:
            row = 0
            for run_id, start, end in group.spans:
                self._places[run_id] = group, row - start
                row += end - start
                if group.lacking:
                    self.failures[run_id] = lacking_error("outputs.readouts", group.lacking[0])

    def of_token(self, run_id: str, position: int) -> dict[str, Array]:
        """A row for each of the run's probes, from the pass that chose the token at `position`."""
        group, shift = self._places[run_id]
        row = position - 1 + shift
        return {name: values[row : row + 1] for name, values in group.values.items()}
