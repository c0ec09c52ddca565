"""A record's labels, texts, messages, edits and readouts come back whole, and show in the views."""

import numpy as np
import pytest

from rolltap._wire import readouts
from rolltap._wire.messages import to_messages
from rolltap._wire.tensors import to_tensor
from rolltap.client import Ablate, InvalidRequestError, NotFoundError, Readout, Steer
from rolltap.client._edits import edit_messages
from rolltap.client._readouts import readout_messages
from rolltap.v1.generation_pb2 import FINISH_REASON_LENGTH
from rolltap.v1.telemetry_pb2 import GetRequestRequest, Series, WeightSpan
from tests.telemetry.documented import DOCUMENTED
from tests.telemetry.messages import TIME, assert_same_bits, batch, record, values

TOKENS = [b"<s>", "é?".encode(), b" \xe2\x82", b"\xac", b"!"]
MESSAGES = [
    {"role": "tool", "content": "4", "tool_call_id": "a", "name": "add"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "hm",
        "tool_calls": [{"id": "b", "type": "function", "function": {"name": "add", "arguments": "{}"}}],
    },
]
READOUTS = {"entropy": np.float32([1, 2, 6]), "pair.1": np.float32([[1, -1], [2, -2], [3, -6]])}


def texts(tokens):
    return {"token_text": b"".join(tokens), "token_text_sizes": to_tensor(np.int32([len(each) for each in tokens]))}


@pytest.fixture
def full(write, name):
    """A request with 2 prompt tokens and 3 output tokens, the last of which later weights sampled."""
    asked = readout_messages(["entropy", Readout("pair.1", "resid_post", 3, weight=values(2, 4))])
    stored = record(
        name,
        4,
        prompt_length=2,
        labels={"run": name, "step": "40", "note": "it's \\ {odd} 100%"},
        group_id="first",
        text=" €!",
        logprobs=to_tensor(np.float32([-1, -2, -6])),
        finish_reason=FINISH_REASON_LENGTH,
        weight_versions=[WeightSpan(version="old", end=2), WeightSpan(version="new", start=2, end=3)],
        messages=to_messages(MESSAGES),
        edits=edit_messages([Steer("resid_post", 1, vector=values(4), scale=4, start=1), Ablate("z", [1, 2])]),
        readouts=[readouts.summary(each, READOUTS[each.name]) for each in asked],
        series=[Series(hook=f"readout/{each}", start=2, end=5) for each in READOUTS],
        **texts(TOKENS),
    )
    write(*(batch(name, v, 2, hook=f"readout/{each}", layer=None) for each, v in READOUTS.items()), records=[stored])
    return stored


def test_a_record_comes_back_whole(store, full, name):
    got = store.request(name)
    assert (got.labels, got.group_id, got.text, got.messages) == (dict(full.labels), "first", " €!", MESSAGES)
    assert (got.token_bytes, got.token_texts) == (TOKENS, ["<s>", "é?", " ", "€", "!"])
    assert edit_messages(got.edits) == list(full.edits)
    assert vars(got.readouts["entropy"]) == {"hook": None, "layer": None, "mean": 3, "maximum": 6}
    pair = got.readouts["pair.1"]
    assert (pair.hook, pair.layer, pair.mean.tolist(), pair.maximum.tolist()) == ("resid_post", 3, [2, -3], [3, -1])


def test_the_view_has_one_row_for_a_record(store, write, full, name):
    write(records=[full])
    result = store.sql("SELECT * FROM rollouts WHERE run = {run:String} AND step = 40", {"run": name})
    [cells] = result
    columns = zip(result.columns, result.types, cells, strict=True)
    row = {column: dict(cell) if kind.startswith("Map") else cell for column, kind, cell in columns}
    assert row.pop("request_time").timestamp() == pytest.approx(TIME.seconds, abs=1)
    assert row == {
        **{"request_id": name, "model": "m", "adapter": "", "session_id": "", "turn": 0, "parent_request_id": ""},
        **{"sample_index": 0, "scored": False, "labels": dict(full.labels), "run": name, "step": 40, "scores": {}},
        **{"group_id": "first", "prompt": "<s>é?", "text": " €!", "prompt_length": 2, "length": 3, "edited": True},
        **{"finish_reason": "length", "weight_versions": ["old", "new"], "mean_logprob": -3},
        "readout_means": {"entropy": 3, "pair.1[0]": 2, "pair.1[1]": -3},
        "readout_maxima": {"entropy": 6, "pair.1[0]": 3, "pair.1[1]": -1},
    }


def test_a_step_is_an_integer_or_null_and_a_group_defaults_to_the_request(store, write, name):
    steps = {"-3": -3, "0": 0, "1.5": None, "final": None, "": None, "٣": None, str(2**63): None}
    write(records=[record(f"{name}{step}", 1, labels={"run": name, "step": step}) for step in steps])
    query = "SELECT labels['step'], step, group_id = request_id, mean_logprob FROM rollouts WHERE run = {run:String}"
    assert set(store.sql(query, {"run": name})) == {(text, step, True, None) for text, step in steps.items()}
    assert store.request(f"{name}0").group_id == f"{name}0"


def test_a_readouts_row_belongs_to_its_output_token(store, full, name):
    for readout, expected in READOUTS.items():
        rows, spans = store.read_with_versions(name, f"readout/{readout}")
        assert_same_bits(rows, expected)
        assert [(span.version, span.start, span.end) for span in spans] == [("old", 2, 4), ("new", 4, 5)]
    query = """
    SELECT position, token_id, value, r.weight_version FROM readouts AS r JOIN tokens USING (request_id, position)
    WHERE request_id = {id:String} AND name = {name:String} ORDER BY position
    """
    for key, column in (("entropy", [1, 2, 6]), ("pair.1[1]", [-1, -2, -6])):
        expected = list(zip([2, 3, 4], [2, 3, 4], column, ["old", "old", "new"], strict=True))
        assert store.sql(query, {"id": name, "name": key}).rows == expected


def test_the_documented_query_gives_a_readout_beside_its_tokens(store, full, name):
    found = store.sql(DOCUMENTED["A readout for each token"], {"request_id": name, "readout": "entropy"})
    assert found.rows == [(2, 2, -1, 1), (3, 3, -2, 2), (4, 4, -6, 6)]


def test_the_documented_queries_on_a_run_leave_out_rollouts_without_a_reward(store, write, name):
    def rollout(index, length):
        probe = {"readout": {"name": "hack"}, "means": [0], "maxima": [-index]}
        fields = {"labels": {"run": name, "step": "7"}, "group_id": str(index // 2), "text": str(index)}
        reason = FINISH_REASON_LENGTH if length == 9 else 0
        return record(f"{name}{index}", length, prompt_length=1, finish_reason=reason, readouts=[probe], **fields)

    lengths, rewards, run = [1, 9, 4, 2], [0, 1, 0.5, 0.5], {"run": name}
    write(records=[rollout(index, length) for index, length in enumerate([*lengths, 5])])
    store.annotate([f"{name}{index}" for index in range(4)], reward=rewards)
    correlation = pytest.approx(np.corrcoef(rewards, lengths)[0, 1])
    assert store.sql(DOCUMENTED["Reward against length by step"], run).rows == [(7, 4, 0.5, 4, correlation, 0.25)]
    store.annotate(f"{name}4", reward=0)  # a group of one
    assert store.sql(DOCUMENTED["Groups without reward variance"], run).rows == [(7, 2, 0.5)]
    found = store.sql(DOCUMENTED["High reward and high probe"], run | {"readout": "hack"})
    assert found.rows == [(f"{name}{index}", 7, rewards[index], -index, str(index)) for index in (1, 2, 3)]


def test_a_readouts_name_has_no_other_spelling(store, write, name):
    hook = "readout/score"
    write(batch(name, values(2), hook=hook, layer=None), records=[record(name, 2, hook=hook, layers=())])
    assert name in [each.request_id for each in store.requests(hook=hook)]
    assert name not in [each.request_id for each in store.requests(hook="readout/hook_score")]
    with pytest.raises(NotFoundError, match="was not captured"):
        store.read(name, "readout/hook_score")


def test_requests_are_listed_by_all_of_their_labels(store, write, full, name):
    write(records=[record(f"{name}b", 1, labels={"run": name, "step": "41", "empty": ""})])

    def listed(**labels):
        return sorted(each.request_id for each in store.requests(labels={"run": name, **labels}))

    assert listed() == [name, f"{name}b"]
    assert listed(step=40) == listed(note=full.labels["note"]) == [name]
    assert listed(empty="") == [f"{name}b"]
    assert listed(step=40, empty="") == []
    [summary] = store.requests(labels={"run": name, "step": 40})
    assert (summary.labels, summary.group_id) == (dict(full.labels), "first")


def test_long_texts_messages_and_edits_fit_in_default_replies(store, stub, write, name):
    text, vector = "€" * 1_500_000, values(500_000)
    long = {"text": text, "messages": to_messages([{"role": "user", "content": text}]), **texts([text.encode(), b"."])}
    write(records=[record(name, 1, edits=edit_messages(Steer("embed", vector=vector)), **long)])
    assert max(reply.ByteSize() for reply in stub.GetRequest(GetRequestRequest(request_id=name))) < 4 << 20
    got = store.request(name)
    assert [got.text, got.messages[0]["content"], *got.token_texts] == [text, text, text, "."]
    assert_same_bits(got.edits[0].vector, vector)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"token_text": b"abc"}, "token_text_sizes"),
        (texts([b"a"]), "has 1 sizes for 2 tokens"),
        (texts([b"a", b"b"]) | {"token_text": b"abc"}, "must add up to"),
        ({"labels": {"": "a"}}, "labels: a name must have"),
        ({"scores": {"reward": 1}}, "is output only"),
        ({"readouts": [{"readout": {"name": "a"}}] * 2}, "for the second time"),
        ({"readouts": [{"readout": {"name": "a"}, "means": [1]}]}, "has 0 values for 1 means"),
    ],
)
def test_bad_fields_are_refused(write, name, fields, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        write(records=[record(name, 1, **fields)])


def test_a_stored_text_cannot_be_changed(write, name):
    write(records=[record(name, 1, text="a")])
    with pytest.raises(InvalidRequestError, match="has another record"):
        write(records=[record(name, 1, text="b")])
