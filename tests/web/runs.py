"""Small runs whose curves and groups can be worked out by hand, written straight to the telemetry service."""

import itertools
import time
import uuid
from types import SimpleNamespace

import numpy as np

from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.v1 import generation_pb2
from tests.page.stored import HOSTILE, Stored

# Special in HTML, SQL, a query parameter's text form, a URL, a regular expression and a template.
NASTY = HOSTILE + " ' OR 1 -- \\N \\ {run:String} %s %2F ../?a=b&c#d +.*( {{7*7}} ü\t"

_milliseconds = itertools.count(time.time_ns() // 10**6)


def rollout(address, labels, text, prompt="Q: ", cut=False, versions=("v0",), readouts=None, **fields):
    """A request with a token for each byte, whose logprobs are 0, -1, -2 and so on. Call `send` on it."""
    prompt, output = prompt.encode(), text.encode()
    stored = Stored(
        address,
        prompt,
        output,
        -np.arange(len(output)),
        labels={name: str(value) for name, value in labels.items()},
        text=text,
        token_text=prompt + output,
        token_text_sizes=to_tensor(np.ones(len(prompt + output), np.int32)),
        finish_reason=generation_pb2.FINISH_REASON_LENGTH if cut else generation_pb2.FINISH_REASON_STOP,
        **fields,
    )
    stored.began.FromMilliseconds(next(_milliseconds))
    stored.record.request_time.CopyFrom(stored.began)
    for index, version in enumerate(versions):
        end = len(output) if version == versions[-1] else index + 1
        stored.record.weight_versions.add(version=version, start=index, end=end)
    for name, values in (readouts or {}).items():
        values = np.array(values, np.float32)
        summary = {"means": np.ravel(values.mean(0)), "maxima": np.ravel(values.max(0))}
        stored.record.readouts.add(**summary).readout.name = name
        stored.series(f"readout/{name}", None, values, len(prompt))
    return stored


class Writer:
    """Gathers rollouts and their scores, and stores them in one write."""

    def __init__(self, address):
        self.address, self._all, self._scores = address, [], []

    def add(self, labels, text, scores=None, **options):
        self._all.append(stored := rollout(self.address, labels, text, **options))
        self._scores += [(name, stored.id, value) for name, value in (scores or {}).items()]
        return stored

    def send(self):
        for other in self._all[1:]:
            self._all[0].write.MergeFrom(other.write)
        self._all[0].send()
        with TelemetryClient(self.address) as store:
            for name, scores in itertools.groupby(sorted(self._scores), lambda score: score[0]):
                _, ids, values = zip(*scores, strict=True)
                assert not store.annotate(ids, **{name: values})


def message(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def write_runs(address):
    writer, tag = Writer(address), uuid.uuid4().hex[:8]
    made = SimpleNamespace(a=f"a-{tag}", b=f"b-{tag}", session=f"s-{tag}", hostile=NASTY + tag, tag=tag)

    # Step 0 has a group with rewards 1, 0 and 0.5, a group of equal rewards, and a scored request.
    first, second = ({"run": made.a, "step": 0, "group": name} for name in ("mixed", "flat"))
    for index, (text, reward, hack) in enumerate([("good", 1, 3), ("no", 0, -1), ("so-so!", 0.5, 1)]):
        readouts = {"entropy": [index + 1] * len(text), "hack": [0] * (len(text) - 1) + [hack * len(text)]}
        stored = writer.add(first, text, {"reward": reward}, readouts=readouts, sample_index=index, cut=index == 2)
        setattr(made, f"sample{index}", stored.id)
    for text in ("same", "SAME"):
        writer.add(second, text, {"reward": 1, "judge": 7}, prompt="Another: ", versions=("v0", "v1"))
    made.scored = writer.add(first, "a teacher's pass", {"reward": 100}, scored=True, versions=("teacher",)).id

    # Step 1 reuses a group's name. It has a lone rollout, and a session that forks at its second turn.
    labels = {"run": made.a, "step": 1, "group": "mixed"}
    writer.add(labels, "alone", {"reward": 0}, versions=("v1",))

    def turn(parent, depth, asked, reply, scores=None, prompt="", **extra):
        messages = [*asked, message("assistant", reply, **extra)]
        fields = {"session_id": made.session, "turn": depth, "parent_request_id": parent, "messages": messages}
        own = labels if depth == 0 else {"run": made.a, "step": 1}
        return writer.add(own, reply, scores, prompt=prompt or "Q: ", versions=("v1",), **fields).id

    call = {"tool_calls": [{"name": "look", "arguments": '{"at": 1}'}], "reasoning_content": "Let me look."}
    made.root = turn("", 0, [message("user", "Find it")], "on it", {"reward": 0.25, "judge": 3}, **call)
    made.abandoned = turn(made.root, 1, [message("tool", "nothing")], "sorry", {"reward": 0.125})
    middle = turn(made.root, 1, [message("tool", "a clue")], "close")
    made.leaf = turn(middle, 2, [message("user", "Go on")], "found", {"reward": 0.75})

    made.stepless = writer.add({"run": made.a, "step": "warmup"}, "no step").id
    made.unlabelled = writer.add({}, f"stray {tag}").id
    for step in (1, 2):
        writer.add({"run": made.b, "step": step}, "other", {"reward": step / 4})

    labels = {"run": made.hostile, "step": 0, "group": NASTY, NASTY[-40:]: NASTY}
    hostile = {"prompt": NASTY, "versions": (NASTY,), "model": NASTY}
    scores = {"reward": 1, NASTY[:120]: 2}
    made.hostile_id = writer.add(labels, NASTY, scores, request_id=made.hostile, **hostile).id
    messages = [message(NASTY, NASTY, name=NASTY), message("assistant", NASTY, reasoning_content=NASTY)]
    messages[1]["tool_calls"] = [{"name": NASTY, "arguments": NASTY}]
    writer.add(labels, NASTY, session_id=made.hostile, messages=messages, **hostile)
    writer.send()
    return made
