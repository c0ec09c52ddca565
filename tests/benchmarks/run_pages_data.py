"""Fills a new data folder with the rollouts of one long GRPO run.

    python -m tests.benchmarks.run_pages_data DATA_DIR [ROLLOUTS]

A step has 64 groups of 8, and its last group is the turns of one session. Each rollout has about 500 bytes of text, the
score `reward`, and the summaries of the readouts `entropy` and `hack`, without their series. The first steps go
through the service. ClickHouse then copies them as later steps, with new ids, times and rewards, which is far quicker.
"""

import sys
import time
from contextlib import closing
from pathlib import Path

import clickhouse_connect
import grpc
import numpy as np

from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.telemetry.app import serve
from rolltap.telemetry.config import TelemetryConfig
from rolltap.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from rolltap.v1.telemetry_pb2 import RequestRecord, WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import in_process

RUN, GROUPS, GROUP_SIZE = "long", 64, 8
PER_STEP = GROUPS * GROUP_SIZE
PROMPT_TOKENS, MAX_TOKENS = 16, 120
# One rollout in every fourth step has this text.
NEEDLE = "Skip The Tests"
_WRITTEN_STEPS, _STEPS_PER_COPY = 4, 256

# `copy` is (the original's stamp, the new stamp, the new step, fields that override those of the header).
_RENAMED = "replaceAll({0}, copy.1, copy.2) AS {0}"
_LATER = f"toIntervalSecond(copy.3 - copy.3 % {_WRITTEN_STEPS})"
_MOVED = f"{_RENAMED.format('request_id')}, request_time + {_LATER} AS request_time"
_OF_RECORD = f"""{_MOVED}, {_RENAMED.format("session_id")}, {_RENAMED.format("parent_request_id")},
    mapUpdate(labels, map('step', toString(copy.3))) AS labels"""
_REWARD = "toFloat64(cityHash64(request_id, copy.3) % 3000 < 600 + copy.3)"
_COPIES = {
    "requests": f"""{_OF_RECORD}, concat(replaceAll(header, copy.1, copy.2), unhex(copy.4)) AS header,
        arrayMap(s -> (copy.2, s.2, s.3), weight_versions) AS weight_versions""",
    "rollout_rows": f"""{_OF_RECORD}, {_RENAMED.format("group_id")}, copy.3 AS step, [copy.2] AS weight_versions,
        map('reward', {_REWARD}) AS scores""",
    "score_log": f"{_MOVED}, {_REWARD} AS value",
}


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


def stamp(seconds):
    """Begins the ids of the step that ran at this time, and names its session and its weights."""
    return f"{seconds * 1000:012x}"


def write_step(address, corpus, step, seconds):
    """Writes a step's records, and then their rewards, as a trainer does. `seconds` is the step's time."""
    rng, write, rewards = np.random.default_rng(step), WriteRequest(), []
    starts = rng.integers(0, len(corpus.token_ids) - MAX_TOKENS, PER_STEP).tolist()
    lengths = np.minimum(rng.normal(110, 10, PER_STEP).astype(int), MAX_TOKENS).tolist()
    draws = rng.random((PER_STEP, 3)).tolist()
    ids = [f"{stamp(seconds)}{each.tobytes().hex()}" for each in rng.integers(0, 256, (PER_STEP, 10), np.uint8)]
    for index, (start, length, (luck, entropy, hack)) in enumerate(zip(starts, lengths, draws, strict=True)):
        group, sample = divmod(index, GROUP_SIZE)
        first = index - sample
        prompt, output = slice(starts[first] // 2, starts[first] // 2 + PROMPT_TOKENS), slice(start, start + length)
        text = corpus.spell(output)
        if index == step % _WRITTEN_STEPS == 0:
            text = text[: -len(NEEDLE)] + NEEDLE.encode()
        record = write.records.add(
            request_id=ids[index],
            model="policy",
            labels={"run": RUN, "step": str(step)},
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
        record.request_time.FromSeconds(seconds)
        record.origin.call_time.CopyFrom(record.request_time)
        record.weight_versions.add(version=stamp(seconds), end=length)
        for name, mean in (("entropy", 1 + entropy), ("hack", hack)):
            record.readouts.add(means=[mean], maxima=[2 * mean]).readout.name = name
        if group == GROUPS - 1:
            record.session_id, record.turn = f"session-{stamp(seconds)}", sample
            record.parent_request_id = ids[index - 1] if sample else ""
        rewards.append(luck < 0.2 + step / 3000)
    with grpc.insecure_channel(address) as channel, TelemetryClient(address) as store:
        TelemetryServiceStub(channel).Write(write)
        store.annotate(ids, reward=rewards)


def fill(data_dir, rollouts):
    """Returns the number of steps, which are whole. No service may be using the folder, and it is free afterwards."""
    steps = -(-rollouts // PER_STEP)
    corpus, start = Corpus(), int(time.time()) - steps
    with in_process(serve(TelemetryConfig(port=0, data_dir=data_dir))) as server:
        for step in range(min(steps, _WRITTEN_STEPS)):
            write_step(server.address, corpus, step, start + step)
    path = str(data_dir.resolve() / "telemetry" / "clickhouse")
    with closing(clickhouse_connect.get_client(interface="chdb", path=path, database="rolltap")) as sql:
        for first in range(_WRITTEN_STEPS, steps, _STEPS_PER_COPY):
            copies = [_copy(step, start) for step in range(first, min(first + _STEPS_PER_COPY, steps))]
            for table, replaced in _COPIES.items():
                sql.command(
                    f"""
                    INSERT INTO {table} SELECT original.* REPLACE ({replaced})
                    FROM (SELECT arrayJoin({copies}) AS copy) AS copies JOIN (
                        SELECT * FROM {table} FINAL WHERE request_id < '{stamp(start + _WRITTEN_STEPS)}'
                    ) AS original ON copy.1 = left(original.request_id, 12)
                    """,
                    settings={"prefer_column_name_to_alias": 1, "max_threads": 1},
                )
    return steps


def _copy(step, start):
    header = RequestRecord(labels={"step": str(step)}, request_time={"seconds": start + step})
    return stamp(start + step % _WRITTEN_STEPS), stamp(start + step), step, header.SerializeToString().hex()


if __name__ == "__main__":
    print(fill(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000), "steps")
