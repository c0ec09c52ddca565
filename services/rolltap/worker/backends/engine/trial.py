"""Runs a few tokens through a new engine, with every hook on, to learn what it gives for this model."""

import hashlib
import logging
import queue
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rolltap._wire.hooks import NO_END, Site
from rolltap._wire.shared_tensors import SharedArray
from rolltap._wire.tensors import Array
from rolltap.serving.process.startup import StartupError
from rolltap.tap._edits import Change, RowEdit
from rolltap.worker.backends.engine.array_files import ArrayFiles, arrays_of
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.hook_checks import editable_sites, trusted_sites
from rolltap.worker.backends.engine.interface import Engine, Run, new_run_id
from rolltap.worker.backends.engine.loop import RunFailures
from rolltap.worker.backends.engine.messages import Greeting, RunPlan, edited_site, pack
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions

log = logging.getLogger(__name__)

# The trial both prefills and decodes, since an engine replays CUDA graphs only for decoding.
_PROMPT_TOKENS, _ALL_TOKENS = 12, 16
_POLL_SECONDS = 0.1


class Abilities(NamedTuple):
    greeting: Greeting
    sites: list[Site]  # to capture and probe
    edit_sites: list[Site]
    experts_per_token: int


class _Sample(NamedTuple):
    rows: dict[Site, Array]  # of the sites that never lacked any
    unedited: set[Site]
    has_experts: bool


class Trial:
    def __init__(
        self, engine: Engine, channel: Channel, files: ArrayFiles, failures: RunFailures, max_seconds: float
    ) -> None:
        self._engine, self._channel, self._files, self._failures = engine, channel, files, failures
        self._deadline = time.monotonic() + max_seconds

    def run(self, vocab_size: int, layer_count: int) -> Abilities:
        """Raises StartupError if the engine cannot sample through rolltap's hook."""
        greeting = self._greeting()
        rows, _, has_experts = self._sample(greeting, vocab_size)
        sites = trusted_sites(rows, layer_count)
        if refused := sorted({site.hook for site in greeting.sites if site not in sites}):
            log.warning("on this model, these hooks fail the trial on some layers or all: %s", ", ".join(refused))
        if greeting.experts_per_token and not has_experts:
            log.warning("the engine's kernels for this model do not give the routed experts")

        edit_sites = []
        if vectors := _vectors({site: rows[site] for site in sites if edited_site(site) == site}):
            edits = [RowEdit(site, Change("steer", _shared(each)), range(NO_END)) for site, each in vectors.items()]
            rows, unedited, _ = self._sample(greeting, vocab_size, edits)
            steered = {site: each for site, each in vectors.items() if site not in unedited}
            edit_sites = editable_sites(sites, rows, layer_count, steered)
        if refused := sorted({site.hook for site in sites if site not in edit_sites}):
            log.warning("on this model, edits of these hooks fail the trial on some layers: %s", ", ".join(refused))
        return Abilities(greeting, sites, edit_sites, greeting.experts_per_token * has_experts)

    def _sample(self, greeting: Greeting, vocab_size: int, edits: Sequence[RowEdit] = ()) -> _Sample:
        total = min(_ALL_TOKENS, self._engine.context_length)
        length = min(
            _PROMPT_TOKENS, total - 1, greeting.capture_rows // len(greeting.sites) if greeting.sites else total
        )
        plan = RunPlan(
            sampling=SamplingOptions(temperature=2),
            draws=range(length, total),
            noise_streams=[0],
            sites=greeting.sites,
            captured=range(total - 1 if greeting.sites else 0),
            experts_start=0 if greeting.experts_per_token else None,
            edits=self._files.dumps(edits),
        )
        # Low ids are ordinary tokens in any vocabulary, and the highest are often untrained.
        prompt = np.random.default_rng(0).integers(min(vocab_size, 10_000), size=length).tolist()
        self._files.hold(arrays := arrays_of(edits))
        self._channel.wanted = True
        self._engine.start([Run(new_run_id(), prompt, total - length, (), 0, pack(plan))])

        pieces: dict[Site, list[Array]] = defaultdict(list)
        lacking: set[Site] = set()
        unedited: set[Site] = set()
        drawn, has_experts = 0, bool(greeting.experts_per_token)
        while drawn < total - length:
            if not (result := self._channel.take(_POLL_SECONDS)):
                self._check()
                continue
            unedited.update(site for _, site in (result.rows.unedited if result.rows else ()))
            for group in result.rows.captured if result.rows else ():
                lacking.update(group.lacking)
                for site, rows in zip(group.sites, group.values, strict=True):
                    pieces[site].append(rows)
            has_experts &= result.experts is not None and result.experts.complete
            drawn += sum(len(tokens.owners) for tokens in result.tokens)
        self._channel.drop_results()
        self._engine.clear_cache()
        self._files.release(arrays)
        whole = {site: np.concatenate(each) for site, each in pieces.items() if site not in lacking}
        return _Sample(whole, unedited, has_experts)

    def _greeting(self) -> Greeting:
        while True:
            try:
                return self._channel.greetings.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._check()

    def _check(self) -> None:
        cause = self._engine.problem() or (None if self._failures.empty() else self._failures.get()[1])
        if self._channel.lost:
            cause = cause or "a process of the engine has ended"
        elif time.monotonic() > self._deadline:
            cause = cause or "it gave no result within --max-step-seconds"
        if cause:
            raise StartupError(f"the engine failed a trial request ({cause}): see its log above")


def _vectors(rows: Mapping[Site, Array]) -> dict[Site, Array]:
    """A random vector for each site, well above the rounding of the site's layer and well below its values."""
    sizes: dict[Site, float] = {}
    for site, each in rows.items():
        scale = each if site.layer is None else rows.get(Site("resid_post", site.layer), each)
        sizes[site] = float(np.median(abs(scale.astype(np.float32)))) / 8
    random = np.random.default_rng(0)
    return {site: random.choice([-size, size], rows[site].shape[1]).astype(np.float32) for site, size in sizes.items()}


def _shared(vector: Array) -> SharedArray:
    return SharedArray(hashlib.sha256(vector.tobytes()).digest(), vector)
