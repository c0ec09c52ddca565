"""A trainer that follows the manual of the first release. The tests run it on that release's client, and on today's.

    trainer.py work|read ROUTER TELEMETRY MODEL FILE

`work` runs one job of each kind and writes their ids to FILE. `read` prints what is stored under those ids, pickled.
Add to it what a later release documents, and never change what is here.
"""

import json
import pickle
import sys
from pathlib import Path

import rolltap.client
from rolltap.client import Capture, Client, NotFoundError, TelemetryClient, pad_samples

CAPTURE = Capture(["resid_post", "attn_pattern"], layers=[0, 2])
RECORD = ("prompt_token_ids", "token_ids", "logprobs", "finish_reason", "weight_versions", "series", "dropped")
SUMMARY = ("model", "request_time", "session_id", "turn", "parent_request_id", "prompt_length", "output_length")
SAMPLE = ("token_ids", "loss_mask", "logprobs", "top_token_ids", "top_logprobs", "routed_experts", "reward", "metadata")
QUERIES = {
    "tokens": "request_id, position, token_id, logprob, weight_version, session_id",
    "vectors": "request_id, hook, layer, position, vector, shape, dtype",
    "norms": "request_id, hook, layer, position, norm, nans, infs",
    "expert_choices": "request_id, position, layer, slot, expert",
}


def user(text):
    return {"role": "user", "content": text}


def work(client, store, model):
    outputs = {"top_logprobs": 128, "routed_experts": True, "capture": CAPTURE}
    sampling = {"max_tokens": 6, "ignore_eos": True, "top_k": 20, "sampling_mask": "support"}
    rollouts = client.generate(["The quick fox", [5, 6, 7]], n=2, seed=1, **sampling, **outputs)
    streamed = list(client.stream([[5, 6, 7]], max_tokens=3, ignore_eos=True))
    assert sum(len(piece.token_ids) for piece in streamed) == 3
    [scored] = client.score([[5, 6]], [[7, 8, 9]], capture=CAPTURE)

    session = client.create_session(extend_after_length=True, metadata={"task": 3}, **sampling, **outputs)
    session.chat([user("Hi")])  # retried by the next line
    messages = [user("Hi"), session.chat([user("Hi")]).message, user("More")]
    client.pause("keep")
    client.update_weights(Path(model).absolute(), version="step-1")
    client.resume()
    branches = session.chat(messages, n=2, max_tokens=300)  # long enough for a part in a file of its own
    session.annotate(reward=0.5)
    session.annotate(reward=1.0, metadata={"best": True}, request_id=branches.choices[1].rollout.request_id)

    ids = [each.request_id for each in (*rollouts, scored, *session.turns())]
    for request_id in ids:
        store.read(request_id, "resid_post", layer=2, wait=60)
    store.delete(ids[:1])  # its sibling still shares its prompt's rows
    history = [*messages, branches.choices[1].message]
    return {"deleted": ids[0], "requests": ids[1:], "session": session.id, "history": history}


def read(client, store, job):
    found = {"client": rolltap.client.__file__, "requests": {}, "samples": [], "sql": {}}
    summaries = {summary.request_id: summary for summary in store.requests()}
    for request_id in job["requests"]:
        record = store.request(request_id, wait=60)
        own = found["requests"][request_id] = {name: plain(getattr(record, name)) for name in RECORD}
        own |= {name: getattr(summaries[request_id], name) for name in SUMMARY}
        own["rows"] = {site: store.read(request_id, *site, wait=60) for site in record.series}
    try:
        store.read(job["deleted"], "resid_post", layer=2)
    except NotFoundError:
        found["deleted"] = job["deleted"] not in summaries

    session = client.session(job["session"])
    found["turns"] = plain(session.turns())
    for sample in session.samples(include_retried=True):
        mask = sample.sampling_mask
        own = {name: getattr(sample, name) for name in SAMPLE}
        own |= {"versions": plain(sample.weight_versions), "mask": [mask.ids, mask.offsets, mask.logprobs]}
        found["samples"].append(own | {"rows": store.read_sample(sample, "resid_post", layer=2, wait=60)})
    found["rewards"] = pad_samples(session.samples()).rewards

    for view, columns in QUERIES.items():
        query = f"SELECT {columns} FROM {view} WHERE request_id IN {{ids:Array(String)}} ORDER BY ALL"
        found["sql"][view] = store.sql(query, {"ids": job["requests"]}).rows
    return found


def plain(value):
    """Without the client's own classes, which the reader of the pickle may not have."""
    return [tuple(each) if isinstance(each, tuple) else each for each in value] if isinstance(value, list) else value


if __name__ == "__main__":
    command, router, telemetry, model, file = sys.argv[1:]
    with Client(router) as client, TelemetryClient(telemetry) as store:
        if command == "work":
            Path(file).write_text(json.dumps(work(client, store, model)))
        else:
            pickle.dump(read(client, store, json.loads(Path(file).read_text())), sys.stdout.buffer)
