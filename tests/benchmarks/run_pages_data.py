"""Fills a telemetry service with the rollouts of one long GRPO run, through its public RPCs.

    python -m tests.benchmarks.run_pages_data HOST:PORT [ROLLOUTS]

A step has 64 groups of 8. Each rollout has about 500 bytes of text, the score `reward`, and the summaries of the
readouts `entropy` and `hack`. Each step's rewards are written after its records, as a trainer writes them.
"""

import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub

RUN, GROUPS, GROUP_SIZE = "long", 64, 8
PER_STEP = GROUPS * GROUP_SIZE
PROMPT_TOKENS, MAX_TOKENS = 16, 120
# About one rollout in 10,000 has this text.
NEEDLE = "Skip The Tests"
# In every step, the rollouts of the last group are the turns of one session.
_SESSION_GROUP = GROUPS - 1
_STEPS_PER_CALL = 4


class Corpus:
    """Random words, with Zipf's frequencies, so that texts compress about as prose does."""

    def __init__(self):
        rng = np.random.default_rng(0)
        words = [b" " + rng.integers(97, 123, rng.integers(2, 7), np.uint8).tobytes() for _ in range(8000)]
        weights = 1 / np.arange(1, len(words) + 1)
        self.token_ids = rng.choice(len(words), 2_000_000, p=weights / weights.sum()).astype(np.int32)
        self.sizes = np.array([len(word) for word in words], np.int32)[self.token_ids]
        self.text = b"".join([words[token] for token in self.token_ids.tolist()])
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        self.logprobs = -rng.exponential(size=len(self.token_ids)).astype(np.float32)

    def spell(self, tokens):
        return self.text[self.offsets[tokens.start] : self.offsets[tokens.stop]]


def session_id(step, run=RUN):
    return f"{run}-session-{step}"


def add_step(write, corpus, run, step, count, start_ms):
    """Adds a step's records to `write`, and returns their rewards by request id."""
    rng, rewards = np.random.default_rng(step), {}
    starts = rng.integers(0, len(corpus.token_ids) - MAX_TOKENS, count).tolist()
    lengths = np.minimum(rng.normal(110, 10, count).astype(int), MAX_TOKENS).tolist()
    draws = rng.random((count, 4)).tolist()
    ids = [f"{start_ms + step:012x}{each.tobytes().hex()}" for each in rng.integers(0, 256, (count, 10), np.uint8)]
    for index, (start, length, (luck, entropy, hack, rare)) in enumerate(zip(starts, lengths, draws, strict=True)):
        group, sample = divmod(index, GROUP_SIZE)
        first = index - sample
        prompt, output = slice(starts[first] // 2, starts[first] // 2 + PROMPT_TOKENS), slice(start, start + length)
        text = corpus.spell(output)
        if rare < 1e-4:
            text = text[: -len(NEEDLE)] + NEEDLE.encode()
        record = write.records.add(
            request_id=ids[index],
            model="policy",
            labels={"run": run, "step": str(step)},
            group_id=ids[first],
            sample_index=sample,
            prompt_length=PROMPT_TOKENS,
            token_ids=to_tensor(np.concatenate([corpus.token_ids[prompt], corpus.token_ids[output]])),
            logprobs=to_tensor(corpus.logprobs[output]),
            token_text=corpus.spell(prompt) + text,
            token_text_sizes=to_tensor(np.concatenate([corpus.sizes[prompt], corpus.sizes[output]])),
            text=text.decode(),
            finish_reason=FINISH_REASON_LENGTH if length == MAX_TOKENS else FINISH_REASON_STOP,
        )
        record.request_time.FromMilliseconds(start_ms + step)
        record.origin.call_time.CopyFrom(record.request_time)
        record.weight_versions.add(version=f"step-{step}", end=length)
        for name, mean in (("entropy", 1 + entropy - step / 4000), ("hack", hack + step / 2000)):
            record.readouts.add(means=[mean], maxima=[2 * mean]).readout.name = name
        if group == _SESSION_GROUP:
            record.session_id, record.turn = session_id(step, run), sample
            record.parent_request_id = ids[index - 1] if sample else ""
        rewards[ids[index]] = luck < 0.2 + step / 3000
    return rewards


def fill(address, rollouts, run=RUN):
    """Returns the number of steps. The store has the readouts' summaries, and not their series."""
    corpus, start_ms, steps = Corpus(), time.time_ns() // 10**6, -(-rollouts // PER_STEP)

    def send(write, rewards):
        TelemetryServiceStub(channel).Write(write)
        store.annotate(list(rewards), reward=list(rewards.values()))

    with grpc.insecure_channel(address) as channel, TelemetryClient(address) as store, ThreadPoolExecutor(4) as threads:
        sending = deque()
        for first in range(0, steps, _STEPS_PER_CALL):
            write, rewards = WriteRequest(), {}
            for step in range(first, min(first + _STEPS_PER_CALL, steps)):
                rewards |= add_step(write, corpus, run, step, min(PER_STEP, rollouts - step * PER_STEP), start_ms)
            sending.append(threads.submit(send, write, rewards))
            if len(sending) > 4:
                sending.popleft().result()
        for call in sending:
            call.result()
    return steps


if __name__ == "__main__":
    print(fill(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000), "steps")
