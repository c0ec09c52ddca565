"""What the callers were given, and what was wrong with it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from rolltap.client import RolltapError
from tests.benchmarks.soak import canned, records

ARRAYS = ("token_ids", "logprobs", "top_token_ids", "top_logprobs", "routed_experts")


@dataclass
class Answer:
    """All that a caller has of one rollout."""

    request_id: str
    sample_index: int
    prompt: np.ndarray
    arrays: dict
    finish_reason: str | None
    versions: set

    @property
    def all_token_ids(self):
        return np.concatenate([self.prompt, self.arrays["token_ids"]])


def answers(pieces):
    """Joins the pieces of one prompt's rollouts."""
    by_index = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [_join(by_index[index]) for index in sorted(by_index)]


def _join(pieces):
    first = pieces[0]
    names = [name for name in ARRAYS if getattr(first, name) is not None]
    arrays = {name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in names}
    versions = {span.version for piece in pieces for span in piece.weight_versions}
    return Answer(first.request_id, first.index, first.prompt_token_ids, arrays, pieces[-1].finish_reason, versions)


@dataclass
class Ledger:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    sessions: dict = field(default_factory=dict)  # the acknowledged turns, by session id
    received: dict = field(default_factory=dict)  # by request id, a digest of each rollout that ended with tokens
    _request_ids: set = field(default_factory=set)

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)
        return holds

    def same(self, subject, got, expected):
        """Compares two dicts of arrays, exactly."""
        for name in got.keys() | expected.keys():
            self.expect(np.array_equal(got.get(name), expected.get(name)), f"{subject} has wrong {name}")

    def enter(self, got, prompt, options, *, whole, first_row=0):
        """Checks one call's answers. Those of a call that was cut short must be right as far as they go.

        The real worker's values wait for the solo passes at the end.
        """
        if whole:
            ends = [(answer.sample_index, answer.finish_reason) for answer in got]
            self.expect(ends == [(i, "length") for i in range(options.get("n", 1))], f"a call ended with {ends}")
        for answer in got:
            name, count = f"rollout {answer.request_id}", len(answer.arrays["token_ids"])
            self.expect(answer.request_id not in self._request_ids, f"{name} was given twice")
            self._request_ids.add(answer.request_id)
            self.expect(np.array_equal(answer.prompt, prompt), f"{name} has another's prompt")
            if answer.finish_reason == "length":
                self.expect(count == options["max_tokens"], f"{name} has {count} of {options['max_tokens']} tokens")
            if "engine_options" in options and count:
                expected = canned.sample(prompt, options["seed"], answer.sample_index, count, options["top_logprobs"])
                if options.get("routed_experts"):
                    expected["routed_experts"] = canned.experts([*prompt, *expected["token_ids"]])[first_row:]
                self.same(name, answer.arrays, expected)
            self.expect(answer.versions <= {"0"}, f"{name} was sampled by the weights {answer.versions}")
            if answer.finish_reason and count:
                self.received[answer.request_id] = records.digest(answer)
            self.counts.update(rollouts=1, tokens=count)

    async def check_session(self, session):
        """It must have the acknowledged turns and no other, and their sample."""
        name, turns = f"session {session.id}", self.sessions[session.id]
        try:
            stored, samples = await session.turns(), await session.samples()
        except RolltapError as failure:
            self.faults.append(f"{name} cannot be read: {failure}")
            return
        ids = [turn.request_id for turn in turns]
        chain = [(turn.parent_request_id, turn.request_id) for turn in stored]
        if self.expect(chain == list(zip([None, *ids], ids, strict=False)), f"{name} has the turns {chain}, not {ids}"):
            got = {key: getattr(samples[0], key) for key in (*ARRAYS, "loss_mask")}
            self.expect(len(samples) == 1, f"{name} has {len(samples)} samples")
            self.same(name, got, _sample(turns))


def _sample(turns):
    token_ids, k = turns[-1].all_token_ids, turns[-1].arrays["top_token_ids"].shape[1]
    sample = {
        "token_ids": token_ids,
        "loss_mask": np.zeros(len(token_ids)),
        "logprobs": np.zeros(len(token_ids)),
        "top_token_ids": np.full((len(token_ids), k), -1),
        "top_logprobs": np.full((len(token_ids), k), -np.inf),
        "routed_experts": canned.experts(token_ids) if "routed_experts" in turns[-1].arrays else None,
    }
    for turn in turns:
        sampled = slice(len(turn.prompt), len(turn.all_token_ids))
        sample["loss_mask"][sampled] = 1
        for name in ("logprobs", "top_token_ids", "top_logprobs"):
            sample[name][sampled] = turn.arrays[name]
    return sample
