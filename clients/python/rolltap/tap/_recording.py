"""Takes chosen rows out of one forward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from google.protobuf.timestamp_pb2 import Timestamp
from torch import Tensor, nn

from rolltap._wire.errors import unsupported
from rolltap._wire.hooks import ATTENTION, CAPTURE_DTYPES, NORM, Site
from rolltap._wire.sender import Shard
from rolltap.tap._attention import KernelLens, Lens
from rolltap.tap._points import Point, argument_names

_DTYPES: Mapping[int, torch.dtype] = {code: getattr(torch, name) for name, code in CAPTURE_DTYPES.items()}


@dataclass(frozen=True, eq=False, slots=True)
class Stream:
    """One request's rows, which come in the order of their positions."""

    model: str
    request_id: str
    request_time: Timestamp
    sites: tuple[Site, ...]
    dtype: int = 0  # as in Capture
    attempt: int = 0
    key_start: int = 0  # attention keeps the keys from this position on
    recomputed_end: int = 0  # rows before this position are marked as recomputed
    shard: Shard | None = None


class Take(NamedTuple):
    """These columns of a batch row are a stream's positions from `start` on."""

    stream: Stream
    row: int
    columns: range
    start: int
    # For attention: the columns of its keys, counted over the cache and the pass, and how many the cache had.
    keys: Sequence[int] = ()
    past: int = 0


class Block(NamedTuple):
    """Values of one shape. They are copies, so the model may go on to change the originals."""

    sites: tuple[Site, ...]
    values: Tensor  # [sites, rows, ...]
    takes: Sequence[Take]  # whose rows they are, in order


class _Group:
    """The takes that want the same, so that each site is indexed once for all of them."""

    def __init__(self, takes: list[Take], width: int, device: torch.device) -> None:
        self.takes = takes
        self.dtype = _DTYPES.get(takes[0].stream.dtype)
        self.rows = torch.tensor([t.row * width + column for t in takes for column in t.columns], device=device)
        self.values: dict[Site, Tensor] = {}
        self.attention: list[dict[Site, Tensor]] = [{} for _ in takes]  # apart, as each has its own number of keys

    def convert(self, values: Tensor) -> Tensor:
        return values.to((self.dtype or values.dtype) if values.is_floating_point() else torch.int32)


_Wanted: TypeAlias = list[tuple[Site, _Group]]


class Recording:
    def __init__(self, points: Mapping[Site, Point], takes: Sequence[Take], lens: Lens | None = None) -> None:
        """`lens` is for a caller that computes attention itself."""
        self.takes = [take for take in takes if take.columns]
        self._points = points
        self._lens = lens
        self._groups: list[_Group] = []
        self._shape = (0, 0)  # [batch, width]
        self._unfit: set[Site] = set()

    def run(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """Returns `forward(**inputs)`. Raises if some site did not give a row for each token."""
        output = self.attempt(forward, **inputs)
        if lacking := self.lacking():
            hook, layer = min(lacking, key=str)
            advice = "; use eager or sdpa attention" if hook in ATTENTION else ""
            place = hook if layer is None else f"{hook} on layer {layer}"
            raise unsupported("capture.hooks", f"{place} did not give one row for each token{advice}")
        return output

    def attempt(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        ids = inputs["input_ids"]
        self._shape = ids.shape
        alike = defaultdict(list)
        for take in self.takes:
            alike[take.stream.sites, take.stream.dtype].append(take)
        wanted: dict[Site, _Wanted] = defaultdict(list)
        for (sites, _), takes in alike.items():
            self._groups.append(group := _Group(takes, ids.shape[1], ids.device))
            for site in sites:
                wanted[Site(site.hook.removesuffix(NORM), site.layer)].append((site, group))

        self._keep(wanted.pop(Site("token_ids", None), []), ids.flatten())
        logits = wanted.pop(Site("final_logits", None), [])
        with ExitStack() as hooks:
            self._attach(wanted, hooks)
            return self._run_for_logits(logits, forward, inputs) if logits else forward(**inputs)

    def lacking(self) -> set[Site]:
        return self._unfit.union(
            *(set(g.takes[0].stream.sites).difference(g.values, g.attention[0]) for g in self._groups)
        )

    def blocks(self) -> Iterator[Block]:
        for group in self._groups:
            yield from _stack(group.values, group.takes)
            for take, values in zip(group.takes, group.attention, strict=True):
                yield from _stack(values, [take])

    def _attach(self, wanted: Mapping[Site, _Wanted], hooks: ExitStack) -> None:
        attending: dict[nn.Module, _Wanted] = defaultdict(list)
        for site, takers in wanted.items():
            point = self._points[site]
            if site.hook in ATTENTION:
                attending[point.module] += takers
            elif point.argument is None:
                hooks.enter_context(point.module.register_forward_hook(partial(self._on_output, point, takers)))
            else:
                on_input = partial(self._on_input, point, takers)
                hooks.enter_context(point.module.register_forward_pre_hook(on_input, with_kwargs=True))
        lens = self._lens or KernelLens(self._shape[1])
        looking = hooks.enter_context(ExitStack())  # leaves the lens if the module raises
        for module, takers in attending.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(_enter, looking, lens)))
            hooks.enter_context(module.register_forward_hook(partial(self._on_attention, looking, lens, takers)))

    def _on_input(self, point: Point, takers: _Wanted, module: nn.Module, args: Any, options: Any) -> None:
        index = point.argument or 0
        self._take(point, takers, args[index] if index < len(args) else options.get(argument_names(module)[index]))

    def _on_output(self, point: Point, takers: _Wanted, _module: nn.Module, _args: Any, output: Any) -> None:
        outputs = output.values() if isinstance(output, dict) else output if isinstance(output, Sequence) else [output]
        tensors = (each for each in outputs if isinstance(each, Tensor))
        if point.width:
            tensors = (each for each in tensors if each.is_floating_point() and each.shape[-1] == point.width)
        self._take(point, takers, next(tensors, None))

    def _take(self, point: Point, takers: _Wanted, value: object) -> None:
        if not isinstance(value, Tensor) or value.is_complex():
            return
        batch, width = self._shape
        value = _local(value.detach())
        if value.ndim > 2 and value.shape[0] in (1, batch) and value.shape[1] == width:
            self._keep(takers, value.expand(batch, *value.shape[1:]).flatten(0, 1), point.arrange)
        elif value.shape[:1] == (batch * width,):
            self._keep(takers, value, point.arrange)

    def _keep(self, takers: _Wanted, value: Tensor, arrange: Callable[[Tensor], Tensor] | None = None) -> None:
        for site, group in takers:
            rows = value.index_select(0, group.rows.to(value.device))
            self._note(site, group, arrange(rows) if arrange else rows)

    def _note(self, site: Site, group: _Group, rows: Tensor) -> None:
        if site in group.values:  # a module that runs twice in a pass has no one value
            self._unfit.add(site)
        elif site.hook.endswith(NORM):
            group.values[site] = torch.linalg.vector_norm(rows.reshape(len(rows), -1).float(), dim=1)
        else:
            group.values[site] = group.convert(rows)

    @torch.no_grad()
    def _on_attention(self, looking: ExitStack, lens: Lens, takers: _Wanted, module: nn.Module, *_: Any) -> None:
        looking.close()
        for site, group in takers:
            for take, values in zip(group.takes, group.attention, strict=True):
                scores = lens.scores(take.row, take.columns, take.past, sinks=int(hasattr(module, "sinks")))
                if scores is None:
                    return
                rows, fill = (
                    (scores.values.softmax(2), 0) if site.hook == "attn_pattern" else (scores.values, -math.inf)
                )
                keys = torch.tensor(take.keys, device=rows.device) - scores.first_key
                rows = rows.index_select(2, keys.clamp(min=0)).masked_fill(keys < 0, fill)
                values[site] = rows.transpose(0, 1).to(group.dtype or scores.dtype)

    def _run_for_logits(self, takers: _Wanted, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """A caller usually asks for few columns of logits. This has the model compute the wanted ones too."""
        model: Any = self._points[Site("final_logits", None)].module
        if (named := inputs.get("return_dict")) is False or (named is None and not model.config.return_dict):
            return self._run_for_logits(takers, forward, {**inputs, "return_dict": True}).to_tuple()
        width, device = self._shape[1], inputs["input_ids"].device
        keep = inputs.get("logits_to_keep", 0)
        asked = keep.tolist() if isinstance(keep, Tensor) else [*range(width)][-keep:]
        extra = sorted({column for _, group in takers for take in group.takes for column in take.columns} - {*asked})
        columns = torch.tensor(asked + extra, device=device)
        if extra:
            with model.get_output_embeddings().register_forward_hook(partial(_redo_first, len(asked))):
                output = forward(**{**inputs, "logits_to_keep": columns})
        else:
            output = forward(**inputs)
        logits = getattr(output, "logits", None)
        if logits is None or logits.shape[1] != len(columns):
            return output
        places = columns.new_zeros(width).index_put_((columns,), torch.arange(len(columns), device=device))
        for site, group in takers:
            rows = (group.rows // width).to(logits.device), places[group.rows % width].to(logits.device)
            self._note(site, group, _local(logits.detach())[rows])
        if extra:
            output.logits = logits[:, : len(asked)]
        return output


def slices(takes: Sequence[Take]) -> Iterator[tuple[Take, slice]]:
    """Where each take's rows are in a block."""
    for take, end in zip(takes, accumulate(len(take.columns) for take in takes), strict=True):
        yield take, slice(end - len(take.columns), end)


def _redo_first(count: int, head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """A product of another shape rounds differently, and the caller's columns must stay as they were, bit for bit."""
    return torch.cat([head.forward(args[0][:, :count]), logits[:, count:]], 1) if count else logits


def _enter(looking: ExitStack, lens: Lens, *_: object) -> None:
    looking.enter_context(lens)


def _local(value: Any) -> Tensor:
    """This rank's part of a tensor that is spread over several."""
    local: Tensor = value.to_local() if hasattr(value, "to_local") else value
    return local


def _stack(values: Mapping[Site, Tensor], takes: Sequence[Take]) -> Iterator[Block]:
    alike = defaultdict(list)
    for site, rows in values.items():
        alike[rows.shape, rows.dtype, rows.device].append(site)
    for sites in alike.values():
        yield Block(tuple(sites), torch.stack([values[site] for site in sites]), takes)
