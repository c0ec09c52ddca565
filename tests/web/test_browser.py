"""The pages in Chromium."""

import uuid

import pytest
from playwright.sync_api import expect

from rolltap.serving.auth.access import Access
from rolltap.web.addresses import link
from tests.page.stored import HOSTILE
from tests.web.runs import NASTY, Writer
from tests.web.visitor import visiting

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser, ui):
    """The test fails if a page logs an error, as for a breach of its policy, or asks another host for anything."""
    problems = []
    with browser.new_context(viewport={"width": 1400, "height": 900}, base_url=ui.url) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
        yield page
    assert [each for each in problems if "status of 401" not in str(each)] == []


def chart(page, key):
    return page.locator(f'.chart[data-key="{key}"]')


def test_from_the_runs_to_a_token_with_the_mouse(page, made):
    page.goto(link("/", name=made.tag))
    for run in (made.a, made.b):
        page.get_by_label(f"Overlay {run}").check()
    page.get_by_role("button", name="Overlay").click()
    reward = chart(page, "score:reward")
    expect(reward.locator(".reading b")).to_have_text(["0.5", "0.375"])  # each run's latest, with b's first
    plot = reward.locator(".u-over")
    box = plot.bounding_box()
    plot.hover(position={"x": box["width"] / 2, "y": 5})
    expect(reward.locator(".reading > *")).to_have_text(["step 1", "0.25", "0.375"])
    expect(chart(page, "versions").locator(".reading > *")).to_have_text(["step 1", "“v0”", "“v1”"])
    plot.click(position={"x": box["width"] / 2, "y": box["height"] - 2})
    expect(page).to_have_url(link("/step", run=made.b, step=1))
    page.go_back()
    plot.click(position={"x": 2, "y": box["height"] - 2})  # only one run has step 0
    expect(page).to_have_url(link("/step", run=made.a, step=0))

    page.get_by_role("link", name="Q:").click()
    page.select_option("[name=shade]", "readout:hack")
    expect(page.locator(".warm8")).to_have_text("d")
    cards = [card.bounding_box() for card in page.locator("article").all()]
    assert len(cards) == 3 and len({card["y"] for card in cards}) == 1
    page.get_by_role("link", name="Sample 0").click()
    expect(page.get_by_label("Shade by")).to_have_value("hack")
    page.hover("#token-6")
    expect(page.locator("#readouts")).to_have_text("entropy1hack12")


def test_the_same_way_with_the_keyboard(page, made):
    page.goto(link("/run", run=made.a, smooth=5))
    chart(page, "length").focus()
    page.keyboard.press("Home")
    expect(chart(page, "score:reward").locator(".reading > *")).to_have_text(["step 0", "0.7"])
    for keys, heading in (("Enter", "Step 0"), ("]", "Step 1"), ("j Enter", "Group mixed"), ("j Enter", "Session")):
        for key in keys.split():
            page.keyboard.press(key)
        expect(page.locator("h1")).to_contain_text(heading)
        page.wait_for_load_state()
    with page.expect_navigation():
        page.keyboard.press("/")
    page.keyboard.press("/")
    page.keyboard.type("FOUND\n")
    expect(page.locator("mark")).to_have_text("found")


def test_the_menu_overlays_a_run(page, made):
    page.goto(link("/run", run=made.a))
    page.focus("#add-run")
    page.select_option("#add-run", made.b)
    expect(chart(page, "score:reward").locator(".reading b")).to_have_text(["0.375", "0.5"])


def test_a_run_is_live_from_before_its_first_step(page, telemetry):
    run = uuid.uuid4().hex
    page.clock.install()
    page.goto(link("/run", run=run))
    expect(page.locator("#state")).to_contain_text("No steps to draw")
    for step in range(2):
        writer = Writer(telemetry)
        writer.add({"run": run, "step": step}, "a", {"reward": step + 5})
        writer.send()
        page.clock.fast_forward("30:00")
        expect(chart(page, "score:reward").locator(".reading b")).to_have_text(str(step + 5))
    expect(page.locator("#state")).to_be_hidden()


def test_a_drag_zooms_and_opens_nothing(page, telemetry):
    writer, run = Writer(telemetry), uuid.uuid4().hex
    for step in range(11):
        writer.add({"run": run, "step": step}, "a")
    writer.send()
    page.goto(link("/run", run=run))
    plot, other = chart(page, "length").locator(".u-over"), chart(page, "cut")
    width = plot.bounding_box()["width"]
    plot.drag_to(plot, source_position={"x": 0.55 * width, "y": 9}, target_position={"x": 0.85 * width, "y": 9})
    for first in (5, 0):
        other.locator(".u-over").hover(position={"x": 2, "y": 9})
        expect(other.locator(".reading span")).to_have_text(f"step {first}")
        if first:
            plot.dblclick()


def test_text_stays_text_in_both_themes(page, made):
    where = {"run": made.hostile, "step": 0}
    addresses = [
        link("/", name=made.hostile),
        link("/run", run=made.hostile),
        link("/step", **where),
        link("/group", **where, id=NASTY, shade="logprob"),
        link("/session", id=made.hostile),
        link("/search", **where, q=NASTY),
        link("/request", id=made.hostile_id),
    ]
    for address in addresses:
        page.goto(address)
        expect(page.locator(".chart h2" if "/run?" in address else "main").filter(has_text=HOSTILE)).to_have_count(1)
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate("[window.hacked, document.images.length]") == [None, 0] and len(backgrounds) == 2


def test_signing_in_and_out(page, telemetry, made):
    with visiting(telemetry, access=Access("secret")) as locked:
        page.goto(address := locked.url + link("/group", run=made.a, step=0, id="mixed"))
        page.keyboard.type("secret\n")
        expect(page.locator("article")).to_have_count(3)
        assert (page.url, page.evaluate("document.cookie")) == (address, "")
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
