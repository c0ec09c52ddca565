"""What the worker and its code inside the engine tell each other. Both ends are the same installation."""

import base64
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.worker.backends.shared.sampling.grammars import TokenTable
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions

_T = TypeVar("_T")


@dataclass(frozen=True)
class HookSettings:
    """From the worker to every rank, before the model loads."""

    address: str  # the Unix socket on which the worker listens
    buffer_bytes: int  # for the rows that one pass captures and probes; 0 puts no hook in the model
    adapter_targets: tuple[str, ...] = ()  # the layers to give LoRA support, such as "qkv_proj"

    @property
    def folder(self) -> Path:
        """The worker's private folder, which also holds new weights. The engine deletes it if the worker is killed."""
        return Path(self.address).parent

    @property
    def token_table_file(self) -> Path:
        """Holds the packed `TokenTable`, before any run has a grammar."""
        return self.folder / "token_table"


@dataclass(frozen=True)
class RunPlan:
    """From the worker to every rank, inside the engine's own request: what to take from the run's passes."""

    sampling: SamplingOptions
    draws: range  # the positions whose tokens to sample or score
    noise_streams: Sequence[int]  # one token is drawn for each; the engine goes on with the first
    earlier_output: list[int] = field(default_factory=list)  # only if `sampling.reads_output`
    scored: Array | None = None  # the token at each position of `draws`
    sites: tuple[Site, ...] = ()
    captured: range = range(0)  # the positions whose rows to copy
    experts_start: int | None = None  # the first position whose routed experts to send
    # These are from `ArrayFiles.dumps`.
    edits: bytes = b""
    probes: bytes = b""


def edited_site(site: Site) -> Site:
    """Where the engine edits `site`. A layer's input is the previous layer's output."""
    return Site("resid_post", site.layer - 1) if site.hook == "resid_pre" and site.layer else site


def pack(message: HookSettings | RunPlan | TokenTable) -> str:
    """As text, which both engines pass to their ranks unchanged."""
    return base64.b64encode(pickle.dumps(message)).decode()


def unpack(text: str, kind: type[_T]) -> _T:
    message: Any = pickle.loads(base64.b64decode(text))
    assert isinstance(message, kind)
    return message


@dataclass(frozen=True)
class Greeting:
    """The first message on the socket."""

    sites: tuple[Site, ...]  # those that may be captured, probed and edited, if they pass the trial
    width: int  # of a row at any site
    capture_rows: int  # how many rows, over all sites, one pass may copy for captures and probes
    max_pass_tokens: int
    experts_per_token: int
    caches_experts: bool  # whether the routed experts of a cached prefix can be read


class Span(NamedTuple):
    """Positions [start, end) of a run."""

    run_id: str
    start: int
    end: int


class Tokens(NamedTuple):
    """The sampler's `Drawn`, with each row's run and the index of its noise stream."""

    owners: list[tuple[str, int]]
    ids: Array
    logprobs: Array
    mask_start: int


class Captured(NamedTuple):
    """The rows of the runs that capture the same sites."""

    sites: tuple[Site, ...]
    spans: list[Span]
    values: Array  # [sites, rows, hidden]; the spans' rows follow one another
    lacking: list[Site]  # the sites that the model did not pass once, with a row for each token


class Probed(NamedTuple):
    """The values of the runs that have the same probes."""

    spans: list[Span]  # the positions that were read
    values: dict[str, Array]  # float32 [rows] or [rows, m], by the probe's name
    lacking: list[Site]


class RowResults(NamedTuple):
    captured: list[Captured]
    probed: list[Probed]
    unedited: list[tuple[str, Site]]  # each run with a site that lacked rows to edit


class Experts(NamedTuple):
    spans: list[Span]
    ids: Array  # int16 [rows, layers, k]
    complete: bool  # whether every layer with experts gave them


class PassResult(NamedTuple):
    spans: list[Span]  # what the pass consumed
    tokens: list[Tokens]
    rows: RowResults | None
    experts: Experts | None
