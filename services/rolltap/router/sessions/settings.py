"""Combines a session's settings with a turn's own options, to make the request that runs."""

from dataclasses import replace
from typing import TypeVar

from google.protobuf.message import Message

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values
from rolltap._wire.output_arrays import wants_mask
from rolltap._wire.stamps import read_stamp, span_stamp
from rolltap.router.config import REPLAY, RouterConfig
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.json_fields import read_json_map
from rolltap.router.request import Request
from rolltap.router.sessions.tree import Tree
from rolltap.router.weight_pin import WeightPin, pin_for
from rolltap.serving.options.validation import temperature_of
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SUPPORT, Outputs, Sampling, SamplingMaskMode
from rolltap.v1.session_pb2 import SessionSettings
from rolltap.v1.session_store_pb2 import StoredSession

M = TypeVar("M", bound=Message)

# The engine options that ask for replay outputs, under rolltap's, SGLang's and vLLM's names.
_ENGINE_REPLAY = {
    *REPLAY,
    *(f"return_{name}" for name in REPLAY),
    *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64", "sampling_logprobs_mode"),
    *("routed_experts_start", "routed_experts_start_len", "routed_experts_prompt_start"),
}
# The engine option inside which SGLang takes its sampling options.
_NESTED = "sampling_params"


def new_header(asked: SessionSettings, config: RouterConfig) -> StoredSession:
    """Returns a new session's header.

    This router's defaults are written into the settings, so that a replica with other flags serves the session in the
    same way.
    """
    if asked.evaluation:
        return StoredSession(settings=asked)
    replay = {name: REPLAY[name] for name in config.replay}
    outputs = _override(Outputs(top_logprobs=config.session_top_logprobs or None, **replay), asked.outputs)
    return StoredSession(
        settings=_override(asked, SessionSettings(outputs=outputs)),
        open_mask_mode="sampling_mask" in replay and not asked.outputs.sampling_mask,
    )


def with_defaults(settings: SessionSettings, request: Request) -> Request:
    request = replace(
        request,
        sampling=_override(settings.sampling, request.sampling),
        outputs=_outputs(settings.outputs, request.outputs),
        labels={**settings.labels, **request.labels} if settings.labels else request.labels,
        edits=request.edits or settings.edits,
        capture=request.capture or (settings.capture if settings.HasField("capture") else None),
        engine_options={**settings.engine_options, **request.engine_options},
        cache_salt=request.cache_salt or settings.cache_salt,
        weight_pin=_session_pin(settings, request.weight_pin),
    )
    if request.outputs.ranks or request.outputs.HasField("chosen_token_ids"):
        name = "ranks" if request.outputs.ranks else "chosen_token_ids"
        raise unsupported(f"outputs.{name}", "a session's samples do not keep this; score the sample instead")
    options = read_json_map(request.engine_options, "engine_options")
    nested = options[_NESTED] if isinstance(options.get(_NESTED), dict) else {}
    if not settings.evaluation:
        for name in sorted({*options, *nested} & {"temperature", *_ENGINE_REPLAY}):
            raise invalid(f"engine_options[{name}]", "a training session must know this: set rolltap's own option")
        if request.outputs.routed_experts_start:
            raise invalid("outputs.routed_experts_start", "a session asks for the rows that it lacks by itself")
        return request

    outputs = _copy(request.outputs)
    for name in (*REPLAY, "routed_experts_start"):
        outputs.ClearField(name)
    kept = {name: value for name, value in request.engine_options.items() if name not in _ENGINE_REPLAY}
    if nested.keys() & _ENGINE_REPLAY:
        kept |= json_values({_NESTED: {name: value for name, value in nested.items() if name not in _ENGINE_REPLAY}})
    return replace(request, outputs=outputs, engine_options=kept)


def _outputs(defaults: Outputs, own: Outputs) -> Outputs:
    """A turn's readouts add to the session's, so an agent that asks for one cannot turn the trainer's probes off."""
    outputs = _override(defaults, own)
    if own.readouts:
        named = {readout.name for readout in own.readouts}
        outputs.readouts.extend(readout for readout in defaults.readouts if readout.name not in named)
    return outputs


def _session_pin(settings: SessionSettings, own: WeightPin | None) -> WeightPin | None:
    if not settings.HasField("weight_version"):
        return own
    if own and own.wanted != settings.weight_version:
        raise invalid("weight_version", f"the session keeps {settings.weight_version!r}, from its creation")
    return pin_for(settings.weight_version)


def _first_stamp(tree: Tree) -> str | None:
    """The weights of the first turn, if the session keeps to one weight version."""
    if not (tree.stored.settings.HasField("weight_version") and tree.exchanges):
        return None
    return next(map(span_stamp, tree.exchanges[0].stored.turns[0].weight_versions), None)


def for_turn(tree: Tree, own: Request, *, keep_candidates: bool) -> Request:
    """Returns the request to run: the caller's request `own`, with the session's defaults filled in.

    With `keep_candidates`, a turn that asks for fewer candidates than the session's default still gets the default.
    """
    settings = tree.stored.settings
    if settings.lock_sampling:
        own = _unlocked_part(settings, own)
    if tree.exchanges and not settings.evaluation:  # the first turn sets the temperature and replay defaults
        first = tree.exchanges[0].stored
        fixed = _copy(settings)
        fixed.outputs.MergeFrom(Outputs(**{name: getattr(first.outputs, name) for name in REPLAY}))
        if first.temperature != 1:
            fixed.sampling.temperature = first.temperature
        settings = fixed
    request = with_defaults(settings, own)
    if request.weight_pin and (stamp := _first_stamp(tree)) is not None:
        request.weight_pin.stamp = stamp
    if keep_candidates and 0 <= request.outputs.top_logprobs < settings.outputs.top_logprobs:
        request = with_outputs(request, Outputs(top_logprobs=settings.outputs.top_logprobs))
    if own.named_mask_mode is not None and not settings.evaluation:
        request = _with_mask_mode(request, own.named_mask_mode, settings.outputs)
    check_fixed(tree, request)
    return request


def _unlocked_part(settings: SessionSettings, own: Request) -> Request:
    """Returns what a turn may still choose under `lock_sampling`: where its reply ends, but not how tokens are drawn.

    Agents send sampling options that their users cannot turn off, so those are dropped. Engine options are refused,
    because the router cannot tell which of them change sampling.
    """
    if own.edits:
        raise invalid("edits", "the session has lock_sampling, so set these at its creation")
    sampling = Sampling(stop=own.sampling.stop, stop_token_ids=own.sampling.stop_token_ids)
    if own.sampling.HasField("max_tokens"):
        sampling.max_tokens = min(own.sampling.max_tokens, settings.sampling.max_tokens or own.sampling.max_tokens)
        if 0 < sampling.max_tokens < settings.sampling.min_tokens:
            sampling.min_tokens = sampling.max_tokens
    asked, locked = (read_json_map(each.engine_options, "engine_options") for each in (own, settings))
    for name in sorted(without_idle(own.engine_options)):
        if asked[name] != locked.get(name) and not (settings.evaluation and name in _ENGINE_REPLAY):
            raise invalid(f"engine_options[{name}]", "the session has lock_sampling, so set this at its creation")
    return replace(own, sampling=sampling, engine_options={})


def with_outputs(request: Request, changes: Outputs) -> Request:
    """Returns a copy of the request whose outputs have the fields that `changes` sets."""
    return replace(request, outputs=_override(request.outputs, changes))


def _with_mask_mode(request: Request, named: SamplingMaskMode, defaults: Outputs) -> Request:
    """Over HTTP, the turn may ask for the mask and the session name its mode, or the other way round."""
    if not wants_mask(request.outputs):
        if named == SAMPLING_MASK_MODE_SUPPORT:
            raise invalid("sampling_logprobs_mode", "it needs return_sampling_mask, or a session that keeps masks")
    elif named or wants_mask(defaults):
        return with_outputs(request, Outputs(sampling_mask=named or defaults.sampling_mask))
    return request


def check_fixed(tree: Tree, request: Request) -> None:
    """Refuses a turn that changes a training session's temperature or replay outputs, which a sample cannot mix.

    It also refuses a turn whose weights are not those of a concurrent turn that became a pinned session's first.
    """
    settings = tree.stored.settings
    if (pin := request.weight_pin) and (stamp := _first_stamp(tree)) not in (None, pin.stamp):
        raise pin.refusal(f"the session's first turn has {read_stamp(stamp)}")
    if settings.evaluation:
        return
    if tree.exchanges:
        first = tree.exchanges[0].stored
        fixed = _meaning(first.temperature, first.outputs)
    else:
        chosen = {field.name for part in (settings.sampling, settings.outputs) for field, _ in part.ListFields()}
        given = _meaning(settings.sampling.temperature, settings.outputs)
        fixed = {field: value for field, value in given.items() if field.partition(".")[2] in chosen}
        if tree.stored.open_mask_mode and wants_mask(request.outputs):
            del fixed["outputs.sampling_mask"]
    for field, value in _meaning(temperature_of(request.sampling), request.outputs).items():
        if fixed.get(field, value) != value:
            rule = "a training session keeps the value from its creation or first turn"
            raise invalid(field, f"{rule}, which is {fixed[field]}, not {value}")


def _meaning(temperature: float, outputs: Outputs) -> dict[str, object]:
    mask = SamplingMaskMode.Name(outputs.sampling_mask).rpartition("_")[2].lower() if wants_mask(outputs) else "none"
    return {
        "sampling.temperature": temperature,
        "outputs.sampling_mask": mask,
        "outputs.routed_experts": outputs.routed_experts,
        "outputs.indexer_topk": outputs.indexer_topk,
    }


def _override(defaults: M, overrides: M) -> M:
    """Returns `defaults` with each field that `overrides` sets replaced. `MergeFrom` alone would append to lists."""
    merged = _copy(defaults)
    for field, _ in overrides.ListFields():
        merged.ClearField(field.name)
    merged.MergeFrom(overrides)
    return merged


def _copy(message: M) -> M:
    copied = type(message)()
    copied.CopyFrom(message)
    return copied
