"""What the pages say about the runs of runs.py."""

import json
import uuid

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rolltap.web import shading
from rolltap.web.config import ModelTokens
from rolltap.web.rendering import question
from rolltap.web.views import curves, group, search, session, step
from tests.page.stored import TOKEN_BYTES, Stored
from tests.support.templates import template_path
from tests.web.runs import NASTY, Writer
from tests.web.visitor import visiting

REPLIES = "div[@class='text reply']"
RESULTS = "span[@class='excerpt']"


def curves_of(ui, run, **parameters):
    answer = ui.get("/curves.json", params={"run": run, **parameters}).raise_for_status().json()
    return answer | {curve["key"]: curve["values"] for curve in answer["curves"]}


def request_data(ui, request_id, **parameters):
    return json.loads(ui.page("/request", id=request_id, **parameters).root.find(".//script[@id='data']").text)


def test_curves_count_a_session_once_and_a_scored_request_never(ui, made):
    found = curves_of(ui, made.a)
    assert (found["steps"], found["unstepped"]) == ([0, 1], 1)
    assert found["episodes"] == [5, 2]
    assert found["score:reward"] == pytest.approx([(1 + 0 + 0.5 + 1 + 1) / 5, (0 + 0.75) / 2])
    assert found["score:judge"] == [7, 3]
    assert found["length"] == [(4 + 2 + 6 + 4 + 4) / 5, (5 + 4 * 5) / 2]
    assert (found["cut"], found["flat"]) == ([1 / 5, 0], [1 / 2, 0])
    assert (found["mean:entropy"], found["mean:hack"]) == ([2, None], [1, None])
    assert found["max:hack"] == [(12 + 0 + 6) / 3, None]
    assert found["logprob"] == pytest.approx([-(1.5 + 0.5 + 2.5 + 1.5 + 1.5) / 5, -2])
    assert (found["versions"], found["version_names"]) == ([2, 1], [["v0", "v1"], ["v1"]])
    assert curves_of(ui, made.a, reward="judge")["flat"] == [1, None]
    assert curves_of(ui, made.a, **{"from": 1})["steps"] == [1]


def test_a_session_takes_the_mean_reward_of_a_call_s_choices(ui, telemetry):
    writer, run = Writer(telemetry), uuid.uuid4().hex
    first, *others = (
        writer.add({"run": run, "step": 0}, "a", {"reward": reward}, session_id=run, sample_index=index)
        for index, reward in enumerate([0, 1, 0, 0])
    )
    for each in others:
        each.record.request_time.CopyFrom(first.began)
    writer.send()
    assert curves_of(ui, run)["score:reward"] == [0.25]


def test_a_long_run_and_a_wide_probe_say_what_is_left_out(ui, telemetry, monkeypatch):
    writer, run = Writer(telemetry), uuid.uuid4().hex
    for number in range(3):
        stored = writer.add({"run": run, "step": number}, "a", readouts={"wide": [range(12)], "broken": [np.nan]})
    writer.send()
    monkeypatch.setattr(curves, "MAX_STEPS", 2)
    found = curves_of(ui, run, readout="wide[11]")
    assert found["steps"] == [1, 2] and len(found["notes"]) == 2
    assert [found.get(f"mean:wide[{index}]") for index in (7, 8, 11)] == [[7, 7], None, [11, 11]]
    assert found["mean:broken"] == [None, None]
    shaded = ui.page("/group", run=run, step=2, id=stored.id, shade="readout:wide[9]")
    assert shaded.root.find(f".//{REPLIES}/span").get("title") == "9"


def test_the_list_of_runs_leads_to_rollouts_with_no_run_or_step(ui, made):
    page = ui.page("/", name=made.tag.upper())
    row = page.column("Run").index(made.a)
    assert [page.column(name)[row] for name in ("Steps", "Sampled", "Rescored")] == ["0 \u2013 1", "11", "1"]
    assert ui.page(ui.page("/").link("No run label")).texts("h1")
    for run, text in ((made.a, "no step"), ("", f"stray {made.tag}")):
        assert ui.page(ui.page("/step", run=run, step="none").link("Q:")).texts(REPLIES) == [text]


def test_a_step_lists_its_own_groups_in_the_order_asked_for(ui, made, monkeypatch):
    page = ui.page("/step", run=made.a, step=0, sort="score:reward")
    assert page.column("Prompt") == ["Another:", "Q:"]
    assert (page.column("episodes"), page.column("reward")) == (["2", "3"], ["1", "0.5"])
    assert page.column("std") == ["none", f"{np.std([1, 0, 0.5]):.3g}"]
    assert ui.page(page.link("reward")).column("Prompt") == ["Q:", "Another:"]
    later = ui.page(page.link("Step 1 ]"))
    assert (later.column("episodes"), later.column("reward")) == (["2"], ["0.375"])
    monkeypatch.setattr(step, "PAGE_SIZE", 1)
    assert ui.page(ui.page("/step", run=made.a, step=0, sort="size").link("Next page →")).column("episodes") == ["2"]


@pytest.mark.parametrize("template", ["qwen3", "llama3", "gemma3"])
def test_a_list_shows_a_chat_prompt_s_question(template):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Why is\nthe sky blue?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    source = template_path(template).read_text()
    [prompt], _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True, bos_token="")
    assert question(prompt).strip() == "Why is\nthe sky blue?"


def test_a_group_shows_its_episodes_by_reward(ui, made, monkeypatch):
    where = {"run": made.a, "id": "mixed"}
    page = ui.page("/group", **where, step=0)
    assert page.texts(REPLIES) == ["good", "so-so!", "no"]
    assert page.texts("b[@class='reward']") == ["1", "0.5", "0"]
    assert page.texts("span[@class='advantage']") == ["+0.5", "-0.5"]
    assert ui.page("/group", **where, step=0, sort="mean:entropy").texts(REPLIES) == ["so-so!", "no", "good"]
    page = ui.page("/group", **where, step=1)
    assert (page.texts(REPLIES), page.texts("b[@class='reward']")) == (["found", "alone"], ["0.75", "0"])
    assert "Find it" in ui.page(page.link("4 turns →")).texts("main")[0]
    monkeypatch.setattr(group, "PAGE_SIZE", 2)
    page = ui.page("/group", **where, step=0, page=2)
    assert (page.texts(REPLIES), page.texts("span[@class='advantage']")) == (["no"], ["-0.5"])


def test_a_group_is_shaded_on_one_scale(ui, made, monkeypatch):
    def classes(shade):
        page = ui.page("/group", run=made.a, step=0, id="mixed", shade=shade)
        assert page.texts(REPLIES)[0].replace("not shaded from here on", "") == "good"
        return [[span.get("class") for span in reply] for reply in page.root.iterfind(f".//{REPLIES}")]

    assert [reply[-1] for reply in classes("readout:hack")] == ["warm8", "warm4", "cold1"]  # 12, 6 and -2
    assert classes("logprob")[0] == ["warm0", "warm1", "warm3", "warm4"]
    assert classes("readout:unknown") == [[], [], []]
    monkeypatch.setattr(shading, "MAX_SHADED_TOKENS", 6)
    assert classes("logprob")[0] == ["warm0", "warm1", "badge"]


def test_a_session_follows_one_branch_and_leads_to_the_other(ui, made, monkeypatch):
    page = ui.page("/session", id=made.session)
    assert page.texts("div[@class='text']") == ["Find it", "on it", "a clue", "close", "Go on", "found"]
    assert page.texts("div[@class='text call']") == ['look({"at": 1})']
    assert page.texts("a[@class='branch']") == [
        "Turns 0 \u2013 1 reward 0.125 sorry",
        "Turns 1 \u2013 2 reward 0.75 found",
    ]
    assert ui.page(page.link("1")).texts("div[@class='text']") == ["Find it", "on it", "nothing", "sorry"]
    assert ui.page(page.link("Group")).texts(REPLIES) == ["found", "alone"]
    monkeypatch.setattr(session, "PAGE_SIZE", 2)
    assert ui.page("/session", id=made.session, turn=made.leaf).texts("div[@class='text']") == ["Go on", "found"]


def test_a_session_of_tokens_with_a_cycle_of_parents_still_opens(ui, telemetry):
    name = uuid.uuid4().hex
    Stored(telemetry, [1], [2], request_id=f"{name}0", session_id=name, parent_request_id=f"{name}1").send()
    Stored(
        telemetry, [1, 2, 3], [4], request_id=f"{name}1", session_id=name, turn=1, parent_request_id=f"{name}0"
    ).send()
    assert ui.page("/session", id=name, shade="logprob").texts("div[@class='text']") == ["#1", "#2", "#3", "#4"]


def test_high_reward_and_high_probe_is_two_clicks(ui, made):
    page = ui.page(ui.page("/search", run=made.a).link("high reward"))
    assert sorted(page.texts(RESULTS)) == ["SAME", "good", "same"]
    assert ui.page(page.link("high hack max")).texts(RESULTS) == ["good"]


def test_high_means_the_few_winners_of_a_sparse_reward(ui, telemetry):
    writer, run = Writer(telemetry), uuid.uuid4().hex
    for index in range(8):
        writer.add({"run": run}, f"r{index}", {"reward": index == 3})
    writer.send()
    assert ui.page("/search", run=run, high="score:reward").texts(RESULTS) == ["r3"]
    assert len(ui.page("/search", run=run, low="score:reward").texts(RESULTS)) == 7
    assert not ui.page("/search", run=run, high="score:unknown").texts(RESULTS)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"q": "sAmE"}, ["SAME", "same"]),
        ({"q": "another"}, []),
        ({"q": "another", "in": "prompt"}, ["SAME", "same"]),
        ({"step": 0, "sort": "mean:hack", "order": "asc", "label": "group=mixed"}, ["no", "so-so!", "good"]),
        ({"where": ["score:reward<0.3", "length>2"], "sort": "score:reward"}, ["on it", "sorry", "alone"]),
        ({"by": "mean:entropy", "sign": ">=", "value": 3}, ["so-so!"]),
        ({"finish": "length"}, ["so-so!"]),
        ({"kind": "scored"}, ["a teacher's pass"]),
        ({"step": "none"}, ["no step"]),
    ],
)
def test_search(ui, made, parameters, expected):
    assert ui.page("/search", run=made.a, **parameters).texts(RESULTS) == expected


def test_search_has_pages_and_knows_every_measure(ui, made, monkeypatch):
    monkeypatch.setattr(search, "PAGE_SIZE", 1)
    page = ui.page("/search", run=made.a, q="same")
    assert page.texts("mark") + ui.page(page.link("Next page →")).texts("mark") == ["SAME", "same"]
    keys = [key for key, _ in ui.get("/measures.json", params={"run": made.a}).json()]
    assert keys == ["score:reward", "score:judge", "mean:entropy", "max:entropy", "mean:hack", "max:hack"]


def test_hostile_names_and_text_reach_sql_and_links_as_text(ui, made):
    spaced = " ".join(NASTY.split())
    assert curves_of(ui, made.hostile, reward=NASTY[:120])[f"score:{NASTY[:120]}"] == [2]
    groups = ui.page(ui.page("/", name=made.hostile).link("Latest groups"))
    members = ui.page(groups.link(spaced))
    conversation = ui.page(members.link("1 turn →"))
    assert (members.texts(REPLIES), conversation.texts("div[@class='text']")) == ([spaced] * 2, [spaced] * 2)
    filters = {"q": NASTY.upper(), "in": "both", "where": f"score:{NASTY[:120]}>1"}
    found = ui.page("/search", run=made.hostile, sort=f"score:{NASTY[:120]}", label=f"group={NASTY}", **filters)
    assert found.texts("mark") == [spaced] * 2
    assert request_data(ui, made.hostile_id)["labels"]["group"] == NASTY
    refused = ui.page("/search", 400, sort=NASTY)
    for page in (groups, members, conversation, found, refused, ui.page("/run", run=made.hostile)):
        assert not page.texts("img") and all(script.get("src") for script in page.root.iter("script"))


def test_a_request_links_to_where_it_belongs(ui, made):
    data = request_data(ui, made.sample0, start=1, end=5)
    assert (data["scores"], [token["text"] for token in data["tokens"]]) == ({"reward": 1}, list(": go"))
    assert ui.page(dict(data["links"]["trail"])["Group"]).texts(REPLIES)[0] == "good"
    assert len(data["links"]["neighbours"]) == 2
    assert "Group" not in dict(request_data(ui, made.scored)["links"]["trail"])


def test_the_tokenizer_spells_only_its_own_model_s_records(telemetry, made):
    own, other = (Stored(telemetry, [257], [97], model=model).send().id for model in ("mine", "another"))
    with visiting(telemetry, tokens=ModelTokens("mine", TOKEN_BYTES)) as ui:
        assert request_data(ui, own)["spellings"] == {"257": " word", "97": "a"}
        assert request_data(ui, other)["spellings"] == {}


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/nowhere", 404, "list of runs"),
        ("/search?colour=red", 400, "no parameter 'colour'"),
        ("/search?where=length>nan", 400, "a sign and a number"),
        ("/search?page=0", 400, "from 1 to 2,000"),
        ("/search?label=x", 400, "NAME=VALUE"),
        ("/search?order=1;", 400, "one of asc, desc"),
        ("/step?step=99999999999999999999", 400, "must be an integer"),
        ("/step?run=unknown&step=1", 200, "Choose a step"),
        ("/run?run=a&run=b&run=c&run=d&run=e", 400, "at most 4"),
        ("/group", 400, "needs the parameter 'id'"),
        ("/group?id=%00%ff", 404, "Open it from its step"),
        ("/session?id=unknown", 404, "--record-all"),
        ("/request?id=unknown", 404, "a moment after"),
        ("/request?id=" + "x" * 2000, 400, "request_id"),
        ("/assets/..%2Fapp.py", 404, "list of runs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_address_says_what_to_do(ui, address, status, words):
    assert words in ui.problem(address, status)
