"""Builds training samples from a tree, one turn's arrays at a time."""

import heapq
import math
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence

import numpy as np

from rolltap._wire.output_arrays import (
    PASS_ARRAYS,
    READOUT_PREFIX,
    Axis,
    Schema,
    kind_of,
    output_schema,
    readout_shapes,
    wants_pass_arrays,
)
from rolltap._wire.stamps import read_stamp, span_stamp
from rolltap._wire.tensors import Array
from rolltap.router.sessions.part_codec import load_part, prompt_part
from rolltap.router.sessions.tree import Tree, TurnNode
from rolltap.router.store.base import Store
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.session_pb2 import SampleInfo
from rolltap.v1.worker_pb2 import DescribeResponse

# The tree does not record the size of a row of experts. This is about that of the largest models.
_PASS_BYTES = 2048


async def samples(
    store: Store, tree: Tree, leaves: Sequence[TurnNode], aborted: Collection[TurnNode], max_length: int | None
) -> AsyncGenerator[SampleInfo | dict[str, Array], None]:
    """Yields each sample's info, and then pieces of its arrays. See GetSamplesResponse."""
    # A turn that several samples share has loss in only one of them. Trainers drop aborted samples, so a sample that is
    # not aborted is preferred.
    owners: dict[TurnNode, TurnNode] = {}
    for leaf in sorted(leaves, key=aborted.__contains__):
        for turn in leaf.lineage():
            if owners.setdefault(turn, leaf) is not leaf:
                break
    for leaf in leaves:
        length = min(leaf.end, max_length or leaf.end)
        path = leaf.path()
        widest = _widest(path)
        yield _info(tree, path, length, aborted=leaf in aborted)
        for turn in path:
            exchange = turn.exchange
            if exchange.start >= length:
                break
            arrays, _ = await load_part(store, tree.id, turn.stored.request_id)
            passes = {name: arrays.pop(name) for name in PASS_ARRAYS & arrays.keys()}
            if passes:
                prompt_rows, _ = await load_part(store, tree.id, prompt_part(exchange.first_request_id))
                yield {name: rows[: length - 1 - max(exchange.start - 1, 0)] for name, rows in prompt_rows.items()}
                yield {name: rows[: max(length - 1 - exchange.end, 0)] for name, rows in passes.items()}
            arrays |= _widen(arrays, widest)
            arrays.setdefault("constrained", np.zeros(len(turn.token_ids), np.int32))
            yield _unsampled(exchange.token_ids[: length - exchange.start], arrays)
            yield _sampled(turn.token_ids[: max(length - exchange.end, 0)], arrays, loss=owners[turn] is leaf)


def reading_bytes(tree: Tree) -> int:
    """About the most memory that `samples` holds: the arrays of a session's two largest turns."""

    def size(turn: TurnNode) -> int:
        outputs = turn.exchange.stored.outputs
        per_token = 8 * outputs.top_logprobs + _PASS_BYTES * wants_pass_arrays(outputs)
        per_token += 4 * sum(map(math.prod, readout_shapes(outputs).values()))
        return (turn.end - turn.exchange.start) * per_token

    return sum(heapq.nlargest(2, map(size, tree.turns.values())))


def _widest(path: Sequence[TurnNode]) -> Schema:
    """The schema of a sample: the most candidates of any turn, and every turn's readouts."""
    asked = [turn.exchange.stored.outputs for turn in path]
    readouts = {readout.name: readout for outputs in asked for readout in outputs.readouts}
    outputs = Outputs(top_logprobs=max(each.top_logprobs for each in asked), readouts=readouts.values())
    return output_schema(outputs, DescribeResponse())


def _widen(arrays: dict[str, Array], widest: Schema) -> dict[str, Array]:
    """Pads the rows of a turn's candidates to the widest of its sample, and fills in the readouts that it lacks."""
    widened = {}
    for name, (kind, row_shape) in widest.items():
        if name.startswith(READOUT_PREFIX):
            if name not in arrays:
                widened[name] = np.broadcast_to(kind.dtype.type(kind.filler), (len(arrays["logprobs"]), *row_shape))
        elif kind.axis is Axis.OUTPUT and row_shape:
            own = arrays.get(name, np.empty((len(arrays["logprobs"]), 0), kind.dtype))
            if lacking := row_shape[0] - own.shape[1]:
                widened[name] = np.pad(own, ((0, 0), (0, lacking)), constant_values=kind.filler)
    return widened


def _unsampled(token_ids: Array, like: dict[str, Array]) -> dict[str, Array]:
    """Returns the arrays for tokens that were not sampled. The fillers are broadcast, so they take no memory."""
    count = len(token_ids)
    fillers = {
        name: np.broadcast_to(array.dtype.type(kind_of(name).filler), (count, *array.shape[1:]))
        for name, array in like.items()
        if kind_of(name).axis is Axis.OUTPUT
    }
    return {**fillers, "token_ids": token_ids, "loss_mask": np.zeros(count, np.int32)}


def _sampled(token_ids: Array, arrays: dict[str, Array], *, loss: bool) -> dict[str, Array]:
    count = len(token_ids)
    survivors = int(arrays["mask_sizes"][:count].sum()) if "mask_sizes" in arrays else 0
    cut = {name: array[: count if kind_of(name).axis is Axis.OUTPUT else survivors] for name, array in arrays.items()}
    return {**cut, "token_ids": token_ids, "loss_mask": np.full(count, loss, np.int32)}


def _info(tree: Tree, path: Sequence[TurnNode], length: int, *, aborted: bool) -> SampleInfo:
    info = SampleInfo(
        session_id=tree.id, metadata=tree.stored.settings.metadata, truncated=length < path[-1].end, aborted=aborted
    )
    for turn in path:
        if turn.exchange.stored.HasField("capture"):
            info.captured_request_ids.append(turn.stored.request_id)
        if turn.exchange.end < length:
            info.turns.append(tree.describe(turn))
            info.turns[-1].end = min(turn.end, length)
    for stamp, start, end in _spans(path):
        if start < length:
            info.weight_versions.add(start=start, end=min(end, length), **read_stamp(stamp).fields("version"))

    for note in filter(None, map(tree.merged_annotations.get, ["", *(turn.stored.request_id for turn in path)])):
        info.metadata.update(note.metadata)
        if note.HasField("reward"):
            info.reward = note.reward
            if not note.request_id:
                info.session_reward = note.reward
    return info


def _spans(path: Sequence[TurnNode]) -> Iterator[tuple[str, int, int]]:
    for turn in path:
        for span in turn.stored.weight_versions:
            yield span_stamp(span), turn.exchange.end + span.start, turn.exchange.end + span.end
