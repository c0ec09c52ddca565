"""Takes chosen rows out of one forward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.gather import Stream, Take, slices
from rolltap._wire.hooks import ATTENTION, CAPTURE_DTYPES, NORM, Site, overflow_error, site_text
from rolltap.tap._attention import KernelLens, Lens, sees_later_keys
from rolltap.tap._points import Point, argument_key, argument_names, output_key, token_rows

_DTYPES: Mapping[int, torch.dtype] = {code: getattr(torch, name) for name, code in CAPTURE_DTYPES.items()}
_ADVICE = {
    **dict.fromkeys(ATTENTION, "; use eager or sdpa attention"),
    "final_logits": "; call the model that has the output head",
}


class Block(NamedTuple):
    """Values of one shape. They are copies, so the model may go on to change the originals."""

    sites: tuple[Site, ...]
    values: Tensor  # [sites, rows, ...]
    takes: Sequence[Take]  # whose rows they are, in order


class _Group:
    """Takes with the same sites and dtype, grouped so that each site's tensor is indexed once for all of them."""

    def __init__(self, takes: list[Take], width: int, device: torch.device) -> None:
        self.takes = takes
        self.dtype = _DTYPES.get(takes[0].stream.dtype)
        self.rows = torch.tensor([t.row * width + column for t in takes for column in t.columns], device=device)
        self.values: dict[Site, Tensor] = {}
        # One dict for each take, since each has its own number of keys.
        self.attention: list[dict[Site, Tensor]] = [{} for _ in takes]


_Wanted: TypeAlias = list[tuple[Site, _Group]]


class Recording:
    def __init__(
        self,
        points: Mapping[Site, Point],
        takes: Sequence[Take],
        lens: Lens | None = None,
        field: str = "capture.hooks",
    ) -> None:
        """A caller that computes attention itself passes its own `lens`. Refusals name `field`."""
        self._field = field
        self.takes = [take for take in takes if take.columns]
        self._points = points
        self._lens = lens
        self._groups: list[_Group] = []
        self._shape = (0, 0)  # [batch, width]
        self._unfit: set[Site] = set()
        # These flags stay on the device until the pass ends, so that the pass does not wait for them.
        self._saw_later_keys: list[tuple[Site, Tensor]] = []
        self._overflowed: list[tuple[Site, Sequence[Take], Tensor]] = []  # a flag for each row of the takes

    def run(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """Returns `forward(**inputs)`. Raises if some site did not give a row for each token."""
        output = self.attempt(forward, **inputs)
        if not (lacking := self.lacking()):
            return output
        site = min(lacking, key=str)
        if site in self._not_causal():
            problem = (
                "is not causal: a token attends to later ones, as image tokens may, and only earlier keys can be "
                'stored; leave this hook out, or capture causal positions alone, as with tokens="output"'
            )
        else:
            problem = f"did not give one row for each token{_ADVICE.get(site.hook.removesuffix(NORM), '')}"
        raise unsupported(self._field, f"{site_text(site)} {problem}")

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
        """The sites that gave no rows that can be stored."""
        absent = (set(g.takes[0].stream.sites).difference(g.values, g.attention[0]) for g in self._groups)
        return self._unfit.union(self._not_causal(), *absent)

    def overflows(self) -> dict[Stream, RolltapError]:
        """An error for each stream with a finite value that its capture's dtype turned into an infinite one."""
        found: dict[Stream, RolltapError] = {}
        for site, takes, flags in self._overflowed:
            if flags.any():
                for take, own in slices(takes):
                    if flags[own].any():
                        found.setdefault(take.stream, overflow_error(site))
        return found

    def blocks(self) -> Iterator[Block]:
        for group in self._groups:
            yield from _stack(group.values, group.takes)
            for take, values in zip(group.takes, group.attention, strict=True):
                yield from _stack(values, [take])

    def _not_causal(self) -> set[Site]:
        return {site for site, flag in self._saw_later_keys if flag}

    def _attach(self, wanted: Mapping[Site, _Wanted], hooks: ExitStack) -> None:
        """Hooks run in the order of their registration, so those added here see what the user's hooks leave."""
        attending: dict[nn.Module, _Wanted] = defaultdict(list)
        # Subtracting the residual loses digits, so that is done only where a user's hook may change the sum.
        hooked = {adder for site in wanted if (adder := self._points[site].adder) and adder._forward_hooks}
        for site, takers in wanted.items():
            point = self._points[site]
            if site.hook in ATTENTION:
                attending[point.module] += takers
            elif point.adder and point.adder in hooked:
                on_sum = partial(self._on_sum, point, takers)
                hooks.enter_context(point.adder.register_forward_hook(on_sum, with_kwargs=True))
            elif point.argument is None:
                hooks.enter_context(point.module.register_forward_hook(partial(self._on_output, point, takers)))
            else:
                given: list[object] = []
                if point.callers:
                    hold = partial(_hold, given, point.argument)
                    hooks.enter_context(point.module.register_forward_pre_hook(hold, prepend=True, with_kwargs=True))
                on_input = partial(self._on_input, point, takers, given)
                hooks.enter_context(point.module.register_forward_pre_hook(on_input, with_kwargs=True))
        lens = self._lens or KernelLens(self._shape[1])
        looking = hooks.enter_context(ExitStack())  # leaves the lens if the module raises
        for module, takers in attending.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(_enter, looking, lens)))
            on_attention = partial(self._on_attention, looking, lens, takers)
            # This hook runs before the user's, so that the lens does not mistake a softmax in a user's hook for the
            # model's.
            hooks.enter_context(module.register_forward_hook(on_attention, prepend=True))

    def _on_input(self, point: Point, takers: _Wanted, given: list[object], *call: Any) -> None:
        """`given` may hold the caller's tensor. It is read only here, as a pre-hook may have changed it in place."""
        self._take(point, takers, given.pop() if given else _argument(point.argument or 0, *call))

    def _on_sum(self, point: Point, takers: _Wanted, module: nn.Module, args: Any, options: Any, output: Any) -> None:
        residual = _argument(argument_names(module).index("residual"), module, args, options)
        self._take(point, takers, (output if isinstance(output, Tensor) else output[0]) - residual)

    def _on_output(self, point: Point, takers: _Wanted, _module: nn.Module, _args: Any, output: Any) -> None:
        outputs = [output] if isinstance(output, Tensor) else output
        if (key := output_key(outputs, point.width)) is not None:
            self._take(point, takers, outputs[key])

    def _take(self, point: Point, takers: _Wanted, value: object) -> None:
        if not isinstance(value, Tensor) or value.is_complex():
            return
        if (rows := token_rows(_local(value.detach()), *self._shape)) is not None:
            self._keep(takers, rows, point.arrange)

    def _keep(self, takers: _Wanted, value: Tensor, arrange: Callable[[Tensor], Tensor] | None = None) -> None:
        for site, group in takers:
            rows = value.index_select(0, group.rows.to(value.device))
            self._note(site, group, arrange(rows) if arrange else rows)

    def _note(self, site: Site, group: _Group, rows: Tensor) -> None:
        if site in group.values:  # a module that runs twice in a pass has no single value to store
            self._unfit.add(site)
        elif site.hook.endswith(NORM):
            group.values[site] = torch.linalg.vector_norm(rows.reshape(len(rows), -1).float(), dim=1)
        else:
            group.values[site] = self._convert(site, group.takes, rows, group.dtype)

    def _convert(self, site: Site, takes: Sequence[Take], rows: Tensor, dtype: torch.dtype | None) -> Tensor:
        if not rows.is_floating_point():
            return rows.to(torch.int32)
        converted = rows.to(dtype or rows.dtype)
        if converted.dtype == torch.float16 != rows.dtype:
            flags = (converted.isinf() & rows.isfinite()).reshape(len(rows), -1).any(1)
            self._overflowed.append((site, takes, flags))
        return converted

    @torch.no_grad()
    def _on_attention(self, looking: ExitStack, lens: Lens, takers: _Wanted, module: nn.Module, *_: Any) -> None:
        looking.close()
        sinks = int(hasattr(module, "sinks"))
        for site, group in takers:
            for take, values in zip(group.takes, group.attention, strict=True):
                scores = lens.scores(take.row, take.columns, take.past, sinks)
                if scores is None:
                    return
                first_query = take.keys[-len(take.columns)] - scores.first_key
                if self._shape[1] > 1 and first_query + 1 < scores.values.shape[2] - sinks:
                    self._saw_later_keys.append((site, sees_later_keys(scores.values, first_query, sinks)))
                rows, fill = (
                    (scores.values.softmax(2), 0) if site.hook == "attn_pattern" else (scores.values, -math.inf)
                )
                keys = torch.tensor(take.keys, device=rows.device) - scores.first_key
                rows = rows.index_select(2, keys.clamp(min=0)).masked_fill(keys < 0, fill)
                rows = rows.transpose(0, 1)
                values[site] = self._convert(site, [take], rows, group.dtype) if group.dtype else rows.to(scores.dtype)

    def _run_for_logits(self, takers: _Wanted, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Runs the pass so that the model also computes logits for the captured columns.

        A caller such as generate() usually asks for the last column only.
        """
        model: Any = self._points[Site("final_logits", None)].module
        if (named := inputs.get("return_dict")) is False or (named is None and not model.config.return_dict):
            return self._run_for_logits(takers, forward, {**inputs, "return_dict": True}).to_tuple()
        width, device = self._shape[1], inputs["input_ids"].device
        keep = inputs.get("logits_to_keep", 0)
        asked = keep.tolist() if isinstance(keep, Tensor) else [*range(width)][-keep:]
        extra = sorted({column for _, group in takers for take in group.takes for column in take.columns} - {*asked})
        # A user's hook on the head runs after `_redo_last`, and finds the newest token in the last column as usual.
        columns = torch.tensor(extra + asked, device=device)
        if extra:
            with model.get_output_embeddings().register_forward_hook(partial(_redo_last, len(asked)), prepend=True):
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
            output.logits = logits[:, len(extra) :]
        return output


def _redo_last(count: int, head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Computes the last `count` columns' logits again, alone.

    A matrix product of another shape rounds differently, and the caller must get the same bits as without the tap.
    """
    return torch.cat([logits[:, :-count], head.forward(args[0][:, -count:])], 1) if count else logits


def _argument(index: int, module: nn.Module, args: Any, options: Any) -> Any:
    key = argument_key(index, module, args, options)
    return args[key] if isinstance(key, int) else options.get(key)


def _hold(given: list[object], index: int, *call: Any) -> None:
    given.append(_argument(index, *call))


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
