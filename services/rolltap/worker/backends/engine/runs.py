"""Turns a sequence, as far as it has come, into a run for the engine."""

from dataclasses import dataclass

from rolltap._wire.hooks import NORM, Site
from rolltap._wire.output_arrays import empty_arrays
from rolltap._wire.shared_tensors import SharedArray
from rolltap._wire.tensors import Array
from rolltap.worker.backends.engine.array_files import ArrayFiles
from rolltap.worker.backends.engine.interface import Run, new_run_id
from rolltap.worker.backends.engine.messages import RunPlan, pack
from rolltap.worker.backends.shared.sequences import DecodeRollout, DecodeSequence


@dataclass(eq=False, slots=True)
class LiveRun:
    """A run that is in the engine, and what the worker has heard of it."""

    run: Run
    sequence: DecodeSequence
    rollouts: list[DecodeRollout]  # by the index of their noise stream; some may have left the sequence since
    reserved_rows: int  # the most rows that it copies in one pass, from now on
    arrays: frozenset[SharedArray]  # of its edits and probes
    experts_start: int  # the position of the first row in `experts`
    experts: list[Array]
    computed: int = 0
    over: bool = False  # whether the engine ends it without being told


def copied_sites(sequence: DecodeSequence) -> tuple[Site, ...]:
    """The sites whose rows the engine copies for the sequence. The worker computes norms from those rows."""
    sites = sequence.cursor.stream.sites if sequence.cursor else ()
    return tuple(dict.fromkeys(Site(hook.removesuffix(NORM), layer) for hook, layer in sites))


def probed_site_count(sequence: DecodeSequence) -> int:
    return len({probe.site for probe in sequence.request.probes})


def make_run(
    sequence: DecodeSequence,
    end: int,
    reserved_rows: int,
    caches_experts: bool,
    arrays: frozenset[SharedArray],
    files: ArrayFiles,
) -> LiveRun:
    """Returns a run over the sequence's first `end` tokens. A run that stops short only captures or scores."""
    request, cursor, rollouts = sequence.request, sequence.cursor, [*sequence.rollouts]
    prompt_length, first = len(request.prompt), sequence.next_logits + 1
    limits = [cursor.position] if cursor else []
    max_tokens, scored = 1, None
    if request.scored is not None:
        draws = range(first, end + 1)
        scored = request.scored[first - prompt_length : max(end + 1, first) - prompt_length]
        limits.append(first - 1)
    elif end < sequence.length:
        draws = range(0)
    else:
        # The prompt of several rollouts gives each its first token. Each then goes on in a run of its own.
        if sequence.output or len(request.rollouts) == 1:
            max_tokens = request.max_tokens - rollouts[0].token_count
        draws = range(first, first + max_tokens)

    next_pass = rollouts[0].next_pass
    wants_experts = bool(draws) and "routed_experts" in request.arrays
    if wants_experts and not caches_experts:
        limits.append(next_pass)
    plan = RunPlan(
        sampling=request.sampling,
        draws=draws,
        noise_streams=[rollout.noise_stream for rollout in rollouts],
        earlier_output=request.resumed + sequence.output if request.sampling.reads_output else [],
        scored=scored,
        sites=copied_sites(sequence),
        captured=range(cursor.position, min(cursor.end, end + max_tokens - 1)) if cursor else range(0),
        experts_start=next_pass if wants_experts else None,
        edits=files.dumps(request.edits),
        probes=files.dumps(request.probes),
    )
    stop_token_ids = request.stop_token_ids if max_tokens > 1 else frozenset()
    reusable, salt = min(limits, default=None), request.salt.hex() or None
    adapter = request.adapter.number if request.adapter else 0
    run = Run(new_run_id(), sequence.tokens(0, end), max_tokens, stop_token_ids, reusable, pack(plan), salt, adapter)
    experts = [empty_arrays(request.arrays)["routed_experts"]] if wants_experts else []
    return LiveRun(run, sequence, rollouts, reserved_rows, arrays, next_pass, experts)
