import base64
import json

import ml_dtypes
import numpy as np
import pytest

from rolltap.client import Ablate, Steer, TelemetryClient
from rolltap.client._edits import edit_messages
from rolltap.page import maps, source
from rolltap.page.audits import read_audit
from rolltap.serving.process.startup import StartupError
from rolltap.v1 import telemetry_pb2 as pb
from tests.page.stored import Stored, audit_of
from tests.support.services import run_command
from tests.web.runs import rollout


def values(layer, dtype):
    return [(p["start"], np.frombuffer(base64.b64decode(p["data"]), dtype).tolist()) for p in layer["pieces"]]


def noted(data, words):
    return any(words in note for note in data["notes"])


def column(data, name):
    return [token.get(name) for token in data["tokens"]]


def test_a_split_character_goes_to_the_token_that_completes_it(telemetry):
    stored = Stored(telemetry, "a€".encode(), [257, 999, 0xFF, 0xC3]).send()
    data = stored.gather()
    assert column(data, "text") == ["a", "", "", "€", " word", None, "\\xff", "\\xc3"]
    assert data["spellings"][0xE2] == "\\xe2"
    assert noted(data, "tokenizer lacks") and noted(data, "no logprobs") and noted(data, "Nothing was captured")
    assert column(stored.gather(start=3, end=5), "text") == ["€", " word"]


def test_earlier_turns_are_shaded_as_far_as_their_tokens_are_the_same(telemetry):
    spans = [pb.WeightSpan(version="a", start=0, end=1), pb.WeightSpan(version="b", start=1, end=2)]
    first = Stored(telemetry, [1], [2, 3], [-1, -2], weight_versions=spans, parent_request_id="deleted").send()
    second = Stored(telemetry, [1, 2, 3, 4], [5, 6], [-3, -4], turn=1, parent_request_id=first.id).send()
    data = Stored(telemetry, [1, 2, 3, 4, 5, 60], [7], [-5], turn=2, parent_request_id=second.id).send().gather()
    assert column(data, "logprob") == [None, -1, -2, None, -3, None, -5]
    assert column(data, "turn") == [None, 0, 0, None, 1, None, 2]
    assert column(data, "version")[:3] == [None, "a", "b"]
    assert noted(data, "Turn 1 had other tokens from position 5") and noted(data, "deleted has no record")


def test_a_record_spells_itself_and_has_its_turns_readouts_and_its_edits(telemetry):
    first = rollout(telemetry, {}, "ab", prompt="q", readouts={"pair": [[1, 2], [3, 4]]}).send()
    stored = rollout(telemetry, {}, "é", "qab ", readouts={"pair": [[5, 6], [7, 8]]}, parent_request_id=first.id)
    stored.record.edits.extend(
        edit_messages([Steer("embed", vector=[3, 4], scale=2), Ablate("mlp_out", [1, 2], end=3)])
    )
    data = stored.send().gather(token_bytes=None)
    assert column(data, "text") == ["q", "a", "b", " ", "", "é"]
    [readout] = data["readouts"]
    assert (readout["name"], readout["outputs"]) == ("pair", 2)
    assert sorted(values(readout, "<f4")) == [(1, [1, 2, 3, 4]), (4, [5, 6, 7, 8])]
    assert data["edits"] == [
        "steer embed by 2 times a vector of norm 5 at all positions",
        "zero mlp_out, layer [1, 2], at all positions from 0 to 2",
    ]
    assert not data["norms"] and not noted(data, "as ids")


def test_a_request_that_is_its_own_parent_ends(telemetry, monkeypatch):
    monkeypatch.setattr("rolltap.page.tokens.MAX_TURNS", 3)
    stored = Stored(telemetry, [1], [2], [-1], request_id="own-parent", parent_request_id="own-parent").send()
    assert noted(stored.gather(), "last 3 turns")


def test_gaps_are_told_apart_and_the_rows_around_them_are_kept(telemetry, monkeypatch):
    rows = (np.arange(9)[:, None] * [3, 4]).astype(ml_dtypes.bfloat16)
    parts = [range(2), range(4, 5), range(5, 6), range(7, 9)]
    stored = Stored(telemetry, [1] * 9, [2]).series("resid_post", 0, rows, parts=parts, recomputed=[range(5, 6)])
    layer = stored.drop(range(2, 4)).send().gather()["norms"][0]["layers"][0]
    assert values(layer, "<f4") == [(0, [0, 5]), (4, [20, 25]), (7, [35, 40])]
    states = {position: state for start, end, state in layer["marks"] for position in range(start, end)}
    assert states == {2: "dropped", 3: "dropped", 5: "recomputed", 6: "missing"}
    monkeypatch.setattr(source, "MAX_GAPS", 1)
    assert noted(stored.gather(), "were not read")


def test_norms_keep_nan_and_inf_and_stored_norms_are_used(telemetry):
    rows = np.array([[np.nan, 1], [-np.inf, 1], [3e38, 3e38]], np.float32)
    stored = Stored(telemetry, [1] * 5, [2]).series("ln1", 2, rows, start=1).series("final_logits", None, rows)
    data = stored.series("resid_post:norm", 0, np.array([7, 8], np.float32)).send().gather()
    assert [each["hook"] for each in data["norms"]] == ["resid_post:norm", "ln1"]
    assert values(data["norms"][0]["layers"][0], "<f4") == [(0, [7, 8])]
    [(start, norms)] = values(data["norms"][1]["layers"][0], "<f4")
    np.testing.assert_equal((start, norms), (1, [np.nan, np.inf, np.finfo(np.float32).max]))
    assert noted(data, "not drawn: final_logits")


def test_experts_come_from_replay_or_the_hook_and_skip_dense_layers(telemetry):
    routed = np.array([[[-1, -1], [3, 1]], [[-1, -1], [0, 2]]], np.int32)
    stored = Stored(telemetry, [1, 1], [2]).series("routed_experts", None, routed)
    experts = stored.series("router_experts", 4, routed[::-1, 1]).send().gather()["experts"]
    assert {each["layer"]: values(each, "<i4") for each in experts} == {1: [(0, [3, 1, 0, 2])], 4: [(0, [0, 2, 3, 1])]}


def test_attention_past_its_limits_keeps_the_last_positions_and_spread_layers(telemetry, monkeypatch):
    monkeypatch.setattr(maps, "MAX_ATTENTION_POSITIONS", 2)
    monkeypatch.setattr(maps, "MAX_ATTENTION_WEIGHTS", 6)
    scores = np.log(np.array([[1, 1, 1], [1, 1, 1], [9, 1, 3]], np.float32))[:, None]
    stored = Stored(telemetry, [1] * 3, [2])
    for layer in range(4):
        stored.series("attn_scores", layer, scores, attention=pb.ATTENTION_SCORES)
    data = stored.send().gather()
    assert [each["layer"] for each in data["attention"]["layers"]] == [0, 2]
    [(start, codes)] = values(data["attention"]["layers"][0], "u1")
    assert start == 1
    np.testing.assert_allclose((np.array(codes) / 254) ** 2, [1, 0.25, 0.75], atol=0.004)
    assert noted(data, "positions 1 to 2 only") and noted(data, "2 of 4 layers")


def test_a_long_request_shows_its_end_unless_told_otherwise(telemetry):
    stored = Stored(telemetry, [1] * 5000, [2]).series("embed", None, np.ones((5000, 4), np.float32)).send()
    data = stored.gather()
    assert (data["start"], data["end"]) == (905, 5001) and noted(data, "Positions 905 to 5000 are shown, of 5001")
    assert [norm for _, norms in values(data["norms"][0]["layers"][0], "<f4") for norm in norms] == [2] * 4095
    assert stored.gather(start=4999, end=9999)["end"] == 5001
    with pytest.raises(StartupError, match="a page holds 4096"):
        stored.gather(start=0, end=4097)
    with pytest.raises(StartupError, match="has 5001 tokens"):
        stored.gather(start=5001)


def test_an_audit_is_found_among_others_and_a_bad_one_is_named(telemetry, tmp_path):
    with TelemetryClient(telemetry) as store:
        record = store.request(Stored(telemetry, [1], [2, 3]).send().id)
    path, other = tmp_path / "audit.json", json.dumps(audit_of("other"))
    good = audit_of(record.request_id, logprob_gaps=[0.5, "-Infinity"], causes=[{"text": "Why."}], notes=["Note."])
    for text in (json.dumps(good), json.dumps(audit_of(record.request_id, turns=[audit_of("other"), good]))):
        path.write_text(text, encoding="utf-16")  # as PowerShell redirects
        audit = read_audit(path, record)
        assert (audit["logprob_gaps"], audit["remarks"]) == ([0.5, -np.inf], ["Why.", "Note."])
    for text, why in {
        "Clean.": "is not JSON",
        other: "holds no audit of this request",
        json.dumps(good | {"logprob_gaps": [1]}): "for 2 output tokens",
        json.dumps(good | {"kl": "much"}): "not a number",
        json.dumps(good | {"verdict": 1}): "no verdict",
    }.items():
        path.write_text(text)
        with pytest.raises(StartupError, match=why):
            read_audit(path, record)
    with pytest.raises(StartupError, match="cannot be read"):
        read_audit(tmp_path, record)


def test_gaps_of_some_tokens_go_to_their_positions(telemetry, tmp_path):
    with TelemetryClient(telemetry) as store:
        record = store.request(Stored(telemetry, [1], [2, 3, 4]).send().id)
    path = tmp_path / "audit.json"
    path.write_text(json.dumps(audit_of(record.request_id, logprob_gaps=[0.5], logprob_positions=[2])))
    assert read_audit(path, record)["logprob_gaps"] == [None, 0.5, None]


def test_only_the_owner_may_read_a_page_new_or_replaced(telemetry, tmp_path):
    path, name = tmp_path / "page.html", Stored(telemetry, [1], [2]).send().id
    for _ in range(2):
        assert run_command("show", name, "--telemetry", telemetry, "-o", path).returncode == 0
        assert path.stat().st_mode & 0o777 == 0o600
        path.chmod(0o644)
