"""Real rollouts and a real session, from `rolltap up --ui-port` to the pages."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from rolltap.cli.children import Child
from rolltap.client import Client, TelemetryClient
from tests.support.services import eventually
from tests.support.templates import template_path
from tests.web.visitor import Visitor

pytestmark = pytest.mark.slow


def test_the_ui_of_up_shows_what_a_trainer_got(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    shutil.copy(template_path("qwen2_5"), model / "chat_template.jinja")
    ports = [f"--{name}=0" for name in ("port", "telemetry-port", "http-port", "ui-port")]
    with ExitStack() as stack:
        up = Child("up", ["--model", model, "--data-dir", tmp_path / "data", *ports], {"ROLLTAP_TOKEN": "secret"})
        stack.callback(up.stop)
        client = stack.enter_context(Client(up.wait_until_ready("router"), token="secret"))
        store = stack.enter_context(TelemetryClient(up.addresses["telemetry"], token="secret"))
        ui = stack.enter_context(Visitor(base_url=f"http://{up.addresses['ui']}", trust_env=False, timeout=120))
        ui.page("/", 401)
        ui.post("/login", data={"token": "secret"})

        options = {"max_tokens": 4, "ignore_eos": True, "readouts": ["entropy"]}
        rollouts = client.generate(["The quick fox"], n=2, labels={"run": "r", "step": 0}, **options)
        assert not store.annotate([each.request_id for each in rollouts], reward=[1, 0], wait=60)
        session = client.create_session(labels={"run": "r", "step": 1}, extend_after_length=True, **options)
        opening = [{"role": "user", "content": "Hi"}]
        opening.append(session.chat(opening).message)
        for text in ("Left", "Right"):
            session.chat([*opening, {"role": "user", "content": text}])
        session.annotate(reward=0.25)

        def curves():
            found = {curve["key"]: curve["values"] for curve in ui.get("/curves.json?run=r").json()["curves"]}
            return found if (found["length"], found["score:reward"]) == ([4, 12], [0.5, 0.25]) else None

        assert eventually(curves)["mean:entropy"][0] == pytest.approx(
            np.mean([r.readouts["entropy"] for r in rollouts])
        )
        page = ui.page(ui.page("/step", run="r", step=0).link("The quick fox") + "&shade=readout:entropy")
        shades = [float(token.get("title")) for token in page.root.find(".//div[@class='text reply']")]
        assert shades == pytest.approx(rollouts[0].readouts["entropy"], rel=0.01)
        page = ui.page("/session", id=session.id)
        assert page.texts("aside/h2") == ["2 branches"]
        assert page.texts("div[@class='message']") == ["user Hi", "user Right"]
