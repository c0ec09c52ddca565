import json
import re
import shutil
import uuid

import numpy as np
import pytest
from transformers import AutoTokenizer

from rolltap.client import Capture, Client
from rolltap.page.document import render
from rolltap.v1 import telemetry_pb2 as pb
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.page.stored import HOSTILE, Stored, audit_of
from tests.support.activations import hooked_model, solo_activations
from tests.support.canned import router
from tests.support.services import in_process, one_line_error, run_command
from tests.support.templates import template_path

pytestmark = pytest.mark.slow


def readout(page, section, *keys):
    page.focus(f"#{section} .scroll")
    for key in keys:
        page.keyboard.press(key)
    return page.text_content(f"#{section} .readout")


def table(page, name):
    return [row.locator("td").all_text_contents() for row in page.locator(f"#{name} tr").all()]


def pixel(page, section, column, columns):
    """The colour in the first row of a map."""
    script = """(canvas, share) => [...canvas.getContext("2d").getImageData(canvas.width * share, 1, 1, 1).data]"""
    return page.locator(f"#{section} .plot canvas").evaluate(script, (column + 0.5) / columns)


def test_a_session_turn_shows_what_a_plain_forward_pass_gives(telemetry, view, tmp_path):
    model = hooked_model(tmp_path / "model", "qwen3_moe")
    shutil.copy(template_path("qwen3"), tmp_path / "model/chat_template.jinja")
    options = {"max_tokens": 5, "ignore_eos": True, "seed": 1, "top_logprobs": 3, "routed_experts": True}
    options["capture"] = Capture(hooks=["resid_post", "attn_pattern"])
    with (
        in_process(serve(WorkerConfig(model, port=0, device="cpu", telemetry=telemetry))) as worker,
        router(f"grpc://{worker.address}", telemetry=telemetry) as address,
        Client(address) as client,
    ):
        session = client.create_session(extend_after_length=True)
        messages = [{"role": "user", "content": "The quick fox"}]
        first = session.chat(messages, **options)
        last = session.chat([*messages, first.message, {"role": "user", "content": "twice"}], **options).rollout
        path = tmp_path / "turn.html"
        result = run_command("show", last.request_id, "--telemetry", telemetry, "-o", path, "--wait", 60)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{path}\n", "")

    page, ids = view(path), [*last.prompt_token_ids, *last.token_ids]
    solo, at = solo_activations(model, ids), len(first.rollout.prompt_token_ids) + 1
    assert page.locator(".boundary.turn").all_text_contents() == ["turn 0", "turn 1"]
    assert page.locator("#tokens .sampled").count() == 10
    prompt = AutoTokenizer.from_pretrained(model).decode(first.rollout.prompt_token_ids)
    assert "".join(page.locator("#tokens .token").all_text_contents()).startswith(prompt.replace("\n", "↵\n"))

    page.hover(f"#token-{at}")
    assert "Rows made by0" in page.text_content("#inspector")
    logits = solo["final_logits", None][at - 1]
    best = np.sort(logits - np.log(np.exp(logits).sum()))[::-1][:3]
    np.testing.assert_allclose([float(row[2]) for row in table(page, "candidates")[:3]], best, atol=2e-3)

    page.click(f"#token-{at}")
    norm = re.search(r"layer 1: L2 norm (\S+)", readout(page, "norms", "ArrowDown"))[1]
    assert float(norm) == pytest.approx(solo["resid_post:norm", 1][at], rel=1e-3)
    page.select_option("#experts select", "2")
    assert "experts: {} {}.".format(*solo["router_experts", 2][at]) in readout(page, "experts")
    spelled = [
        text.replace(" ", "␣").replace("\n", "↵") for text in map(AutoTokenizer.from_pretrained(model).decode, ids[:5])
    ]
    for axis in (".rows span", ".tick"):
        assert page.locator(f"#attention {axis}").all_text_contents()[:5] == spelled
    page.select_option("#attention [aria-label=Layer]", "1")
    for head, weights in (("mean", solo["attn_pattern", 1].mean(0)), ("2", solo["attn_pattern", 1][2])):
        page.select_option("#attention [aria-label=Head]", head)
        shown = {int(label.split()[0]): float(share[:-1]) / 100 for label, share in table(page, "keys")}
        np.testing.assert_allclose(list(shown.values()), weights[at, list(shown)], atol=0.005)
        assert max(shown.values()) == pytest.approx(weights[at].max(), abs=0.005)


def test_text_stays_text(telemetry, view):
    fields = {
        "request_id": HOSTILE + uuid.uuid4().hex,
        "model": HOSTILE,
        "session_id": HOSTILE,
        "parent_request_id": HOSTILE,
    }
    spans = [pb.WeightSpan(version=HOSTILE, start=0, end=1)]
    stored = Stored(telemetry, [256, 0x1B, *"\u202e".encode()], [256], [-1], weight_versions=spans, **fields)
    stored.record.sampling.stop.append(HOSTILE)
    stored.series("top_token_ids", None, np.array([[256]], np.int32), 5)
    stored.series("top_logprobs", None, np.array([[-1]], np.float32), 5)
    stored.series(HOSTILE, 0, np.ones((5, 2), np.float32)).send()
    page = view(stored.gather(audit=audit_of(stored.id, verdict=HOSTILE, first_hook=HOSTILE, remarks=[HOSTILE])))
    in_audit = ("#verdict", "#remarks", "#audit dl")
    for place in ("#request", "#facts", "#notes", "#token-0", ".version", "#norms", "#inspector", *in_audit):
        assert HOSTILE in page.text_content(place), place
    assert HOSTILE in page.title()
    assert table(page, "candidates")[0][0] == HOSTILE.replace(" ", "␣")
    assert page.locator("#tokens .token").all_text_contents()[1:5] == ["\\u{1b}", "◌", "◌", "\\u{202e}"]
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_the_policy_stops_a_script_that_is_not_the_pages_own(telemetry, browser, tmp_path):
    path = tmp_path / "page.html"
    path.write_text(render(Stored(telemetry, [1], [2]).send().gather()) + "<script>window.ran = 1</script>", "utf-8")
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.evaluate("[window.ran, document.querySelectorAll('#tokens .token').length]") == [None, 2]


def test_bad_values_and_gaps_are_shown_as_such(telemetry, view):
    rows = np.array([1, 2, np.nan, 0, 0, 4, np.inf], np.float32)
    stored = Stored(telemetry, b"abcd", b"efgh", [0, -3, -np.inf, np.nan]).drop(range(3, 4))
    stored.series("resid_post:norm", 0, rows, parts=[range(1), range(1, 3), range(5, 7)], recomputed=[range(1)]).send()
    page = view(stored.gather())
    said = [readout(page, "norms", key).split(": ")[1] for key in ["Home", *["ArrowRight"] * 7]]
    assert said[:7] == [
        "L2 norm 1 (recomputed)",
        "L2 norm 2",
        "L2 norm NaN",
        "dropped",
        "missing",
        "L2 norm 4",
        "L2 norm inf",
    ]
    assert "never consumed" in said[7]
    assert all(state in page.text_content("#norms .legend") for state in ("recomputed", "NaN", "dropped", "missing"))
    # The median takes the scale's middle colour, and twice that its last.
    colours = [pixel(page, "norms", column, 8) for column in (1, 5)]
    np.testing.assert_allclose(colours, [[0xF2, 0xF2, 0xF0, 255], [0xA3, 0x4A, 0x06, 255]], atol=2)
    assert page.locator("#tokens .broken").all_text_contents() == ["g", "h"]
    assert "50%" in page.get_attribute("#token-5", "style") and not page.get_attribute("#token-4", "style")
    page.hover("#token-6")
    assert "Logprob-inf" in page.text_content("#inspector")


def test_the_keyboard_reaches_every_token_in_both_themes(telemetry, view):
    page = view(Stored(telemetry, b"ab\n", b"cd\nef", [-1] * 5).send().gather())
    page.keyboard.press("Tab")
    visited = []
    for key in ("ArrowRight", "ArrowDown", "ArrowUp", "ArrowUp", "Home", "ArrowLeft", "End"):
        page.keyboard.press(key)
        visited.append(page.get_attribute("#tokens", "aria-activedescendant"))
    assert visited == [f"token-{position}" for position in (4, 7, 4, 1, 0, 0, 7)]
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_command_shows_ids_without_a_tokenizer_and_adds_the_audit(telemetry, view, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = Stored(telemetry, [11, 12], [13, 14], [-1, -1], request_id=f"../{uuid.uuid4().hex}").send()
    found = {"first_layer": 0, "first_hook": "ln1", "first_position": 2, "logprob_gaps": [0, -2]}
    (tmp_path / "audit.json").write_text(json.dumps(audit_of(stored.id, **found)))
    command = ("show", stored.id, "--telemetry", telemetry, "--audit", "audit.json", "--start", 1)
    result = run_command(*command)
    assert result.stdout == f"___{stored.id[3:]}.html\n" and "showing token ids" in result.stderr
    page = view(tmp_path / result.stdout.strip())
    assert page.locator("#tokens .token").all_text_contents() == ["12", "13", "14"]
    assert "shown as ids" in page.text_content("#notes")
    assert "ln1, layer 0, position 2" in page.text_content("#audit") and page.text_content("#tokens .parted") == "13"
    page.select_option("#text select", "audit gap")
    assert "100%" in page.get_attribute("#token-3", "style") and not page.get_attribute("#token-2", "style")

    assert run_command(*command, ROLLTAP_MODEL="/a/workers/model").returncode == 0
    assert "is not a page" in run_command(*command, "-o", "audit.json").stderr
    assert json.loads((tmp_path / "audit.json").read_text())["first_layer"] == 0
    assert "no such folder" in one_line_error(run_command(*command, "--model", tmp_path / "none"))
    assert "unknown" in one_line_error(run_command("show", "unknown", "--telemetry", telemetry, "--wait", 0))
