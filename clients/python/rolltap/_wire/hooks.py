"""Resolves a Capture to the series and positions that it names, for the tap, the worker and the router alike."""

import hashlib
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from rolltap._wire.errors import RolltapError, invalid, unsupported
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap.v1 import telemetry_pb2, tensor_pb2
from rolltap.v1.generation_pb2 import CAPTURED_TOKENS_OUTPUT, CAPTURED_TOKENS_PROMPT, Capture, Edit
from rolltap.v1.worker_pb2 import Hook

# The hooks that a model has, each with its layers. A hook that belongs to no layer has none.
Available: TypeAlias = Mapping[str, Sequence[int]]

MAX_HOOKS = 256
MAX_HOOK_BYTES = 256
MAX_LAYERS = 4096
NO_END = 1 << 32
NORM = ":norm"

# rolltap's hook names, in the order in which a model computes them.
NAMES = (
    *("token_ids", "embed", "embed_scaled", "embed_ln", "resid_pre", "ln1_in", "ln1_normalized", "ln1", "attn_in"),
    *("q", "k", "k_scaled", "v", "attn_scores", "attn_pattern", "z", "attn_raw", "attn_out", "attn_out_scaled"),
    *("resid_mid", "ln2_in", "ln2_normalized", "ln2", "mlp_in", "mlp_post", "mlp_raw", "mlp_out", "mlp_out_scaled"),
    *("router_logits", "router_experts", "router_weights", "resid_post"),
    *("final_ln_in", "final_ln_normalized", "final_ln", "final_logits"),
)
ATTENTION = {"attn_pattern": telemetry_pb2.ATTENTION_PATTERN, "attn_scores": telemetry_pb2.ATTENTION_SCORES}
_WITHOUT_NORM = {*ATTENTION, "token_ids", "router_experts"}

CAPTURE_DTYPES = {
    "float32": tensor_pb2.DATA_TYPE_FLOAT32,
    "float16": tensor_pb2.DATA_TYPE_FLOAT16,
    "bfloat16": tensor_pb2.DATA_TYPE_BFLOAT16,
}

_LENS_NAME = re.compile(r"(?:blocks\.(\d{1,9})\.)?(.*)", re.DOTALL)
_LENS_NORMS = {"ln1": "ln1", "ln2": "ln2", "ln_final": "final_ln"}
# TransformerLens's names without "blocks.N." and "hook_", each with the hooks that hold its tensor. Where there are
# several, the first one that the model has holds it.
_LENS_NAMES: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(("tokens", "embed.in"), ("token_ids",)),
    "embed": ("embed_ln", "embed_scaled", "embed"),
    "embed.out": ("embed_scaled", "embed"),
    "embed_ln.out": ("embed_ln",),
    "in": ("resid_pre",),
    "out": ("resid_post",),
    **{f"{theirs}.in": (f"{ours}_in",) for theirs, ours in _LENS_NORMS.items()},
    **{f"{theirs}.normalized": (f"{ours}_normalized",) for theirs, ours in _LENS_NORMS.items()},
    **{f"{theirs}.out": (ours,) for theirs, ours in _LENS_NORMS.items()},
    "ln_final": ("final_ln",),
    "attn_in": (),  # TransformerLens has a copy of the residual stream for each head under this name
    "attn.in": ("attn_in",),
    **{f"attn.{name}": (name,) for name in ("q", "v", "z", "attn_scores")},
    "attn.k": ("k_scaled", "k"),
    **{f"attn.{name}.out": (name,) for name in "qkv"},
    **dict.fromkeys(("attn.pattern", "pattern"), ("attn_pattern",)),
    "attn.o.in": ("z",),
    "attn.out": ("attn_raw",),
    "attn_out": ("attn_out_scaled", "attn_out"),
    "mlp_in": ("ln2_in", "resid_mid"),
    "mlp.in": ("mlp_in",),
    **dict.fromkeys(("mlp.post", "post", "mlp.out.in"), ("mlp_post",)),
    "mlp.expert_indices": ("router_experts",),
    "mlp.out": ("mlp_raw",),
    "mlp_out": ("mlp_out_scaled", "mlp_out"),
}


class Site(NamedTuple):
    """Names one series of a request."""

    hook: str
    layer: int | None


def site_text(site: Site) -> str:
    return site.hook if site.layer is None else f"{site.hook} on layer {site.layer}"


def overflow_error(site: Site) -> RolltapError:
    problem = "has a value beyond 65,504, which float16 cannot hold; use bfloat16"
    return invalid("capture.dtype", f"{site_text(site)} {problem}")


def available(hooks: Iterable[Hook]) -> Available:
    return {hook.name: hook.layers for hook in hooks}


def resolve(name: str, known: Container[str]) -> Site | None:
    """The hook among `known` that `name` spells, and the layer if the name holds one."""
    return next((site for site in spellings(name) if site.hook in known), None)


def spellings(name: str) -> list[Site]:
    """The sites that `name` may mean, likeliest first: rolltap's name, TransformerLens's, or a module's path."""
    stem = name.removesuffix(NORM)
    suffix = name[len(stem) :]
    found = [Site(name, None)]
    if name.startswith(READOUT_PREFIX):  # the caller chose this name, so no part of it is a layer or an alias
        return found
    if lens := _LENS_NAME.fullmatch(stem):
        rest = lens[2].replace("hook_", "")
        meant = [rest] if lens[2] in NAMES else _LENS_NAMES.get(rest, [rest])  # our mlp_in is not their hook_mlp_in
        found += [Site(hook + suffix, int(lens[1]) if lens[1] else None) for hook in meant]
    for number in re.finditer(r"(?<![^.])\d{1,9}(?![^.])", stem):
        found.append(Site(f"{stem[: number.start()]}*{stem[number.end() :]}{suffix}", int(number[0])))
    return found


def check(capture: Capture) -> None:
    """Makes the checks of a Capture that do not depend on the model."""
    if not 1 <= len(capture.hooks) <= MAX_HOOKS:
        raise invalid("capture.hooks", f"name at least one hook, such as resid_post, and at most {MAX_HOOKS}")
    if any(len(name.encode()) > MAX_HOOK_BYTES for name in capture.hooks):
        raise invalid("capture.hooks", f"a name may have at most {MAX_HOOK_BYTES} bytes")
    if capture.HasField("end") and capture.end <= capture.start:
        raise invalid("capture.end", f"the window [{capture.start}, {capture.end}) is empty")
    if capture.HasField("fraction") and not 0 < capture.fraction <= 1:
        raise invalid("capture.fraction", f"must be above 0 and at most 1, not {capture.fraction}")
    if capture.dtype and capture.dtype not in CAPTURE_DTYPES.values():
        raise invalid("capture.dtype", f"must be one of {', '.join(CAPTURE_DTYPES)}")


def sites(capture: Capture, hooks: Available) -> tuple[Site, ...]:
    """The series that `capture` asks of a model, in order. Refuses a hook or a layer that the model lacks."""
    found: set[Site] = set()
    for name in capture.hooks:
        stem = name.removesuffix(NORM)
        site = resolve(stem, hooks)
        if site is None:
            names = ", ".join(each for each in NAMES if each in hooks)
            others = ", and the path of any module with a row for each token"
            if set(hooks) <= set(NAMES):
                others = " on this backend, and more on --backend torch"
            raise invalid("capture.hooks", f"the model has no hook {stem!r}; it has {names or 'none'}{others}")
        if stem != name and site.hook in _WITHOUT_NORM:
            raise invalid("capture.hooks", f"{site.hook} has no norm")
        stored, has = site.hook + name[len(stem) :], hooks[site.hook]
        if not has and site.layer is None:
            found.add(Site(stored, None))
            continue
        wanted = {site.layer} if site.layer is not None else set(capture.layers or has)
        if lacking := wanted.difference(has):
            raise invalid("capture.layers", f"the model has no {site.hook} on layer {min(lacking)}, only on {[*has]}")
        found.update(Site(stored, layer) for layer in wanted)
    return tuple(sorted(found, key=lambda site: (site.hook, site.layer or 0)))


def check_row_hook(name: str, field: str) -> None:
    """Checks the hook's name in a probe or an edit, which take whole rows of one width."""
    if not 1 <= len(name.encode()) <= MAX_HOOK_BYTES:
        raise invalid(field, f"name a hook, such as resid_post, in at most {MAX_HOOK_BYTES} bytes")
    if name.endswith(NORM) or resolve(name, ATTENTION):
        raise invalid(field, f"probes and edits take neither norms nor attention, so not {name!r}")


def named_sites(
    name: str, layers: Sequence[int], hooks: Sequence[Hook], field: str, layers_field: str
) -> tuple[Hook, tuple[Site, ...]]:
    """The hook and the sites of the probe or edit at `field`. Unlike a Capture, it must name its layers."""
    by_name = {hook.name: hook for hook in hooks}
    if (site := resolve(name, by_name)) is None:
        names = ", ".join(each for each in NAMES if each in by_name) or "none"
        raise unsupported(f"{field}.hook", f"the worker offers no hook {name!r} for this; it offers {names}")
    hook, field = by_name[site.hook], f"{field}.{layers_field}"
    if site.layer is not None:
        if set(layers) - {site.layer}:
            raise invalid(field, f"{name!r} names layer {site.layer} already")
        layers = [site.layer]
    if not hook.layers:
        if layers:
            raise invalid(field, f"{hook.name} belongs to no layer")
        return hook, (site,)
    if not layers:
        raise invalid(field, f"{hook.name} needs a layer, one of {[*hook.layers]}")
    if lacking := set(layers).difference(hook.layers):
        raise invalid(field, f"the model has no {hook.name} on layer {min(lacking)}, only on {[*hook.layers]}")
    return hook, tuple(Site(hook.name, layer) for layer in layers)


def check_width(hook: Hook, shape: Sequence[int], field: str) -> None:
    """Refuses an array whose last axis is not the hook's width, if both are known."""
    if hook.width and shape and shape[-1] != hook.width:
        raise invalid(field, f"its width is {shape[-1]}, and a row of {hook.name} has {hook.width} values")


def window(capture: Capture | Edit, prompt_length: int) -> range:
    """The positions to capture or edit. The range may run past the request's end, which is not known yet."""
    start = max(capture.start, prompt_length if capture.tokens == CAPTURED_TOKENS_OUTPUT else 0)
    end = capture.end if capture.HasField("end") else NO_END
    return range(start, min(end, prompt_length) if capture.tokens == CAPTURED_TOKENS_PROMPT else end)


def is_chosen(capture: Capture, name: str) -> bool:
    """Whether the request or session of this name is in the captured fraction. Every process gives the same answer."""
    if not capture.HasField("fraction"):
        return True
    draw = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest()) / (1 << 48)
    return draw < capture.fraction


def series(captured: Iterable[Site], positions: range, token_count: int) -> list[telemetry_pb2.Series]:
    """The `series` entries of a record whose request has rows for its first `token_count` tokens."""
    end = min(positions.stop, token_count)
    by_hook: dict[str, telemetry_pb2.Series] = {}
    for hook, layer in captured:
        entry = by_hook.setdefault(hook, telemetry_pb2.Series(hook=hook, start=min(positions.start, end), end=end))
        if layer is not None:
            entry.layers.append(layer)
    return list(by_hook.values())
