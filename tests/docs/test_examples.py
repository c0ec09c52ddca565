"""Runs each page's Python and shell blocks from top to bottom, as a reader would, beside one `rolltap up`."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from rolltap.cli.main import app
from rolltap.client import Capture, Client, TelemetryClient
from tests.docs.examples import runnable
from tests.docs.pages import PAGES, ROOT, blocks, shell_lines, words
from tests.support.models import SMOLLM2
from tests.support.services import process, up

pytestmark = pytest.mark.slow

ADDRESS = re.compile(r"[\w.-]+:\d{4,5}\b")
# These pages change what the others rely on, so they run after the rest, in this order.
LAST = [
    "operate/storage/clickhouse",  # deletes the placeholders' requests
    "reference/python/tap",  # stores another model's rows, which an export refuses to mix with SmolLM2's
    "guides/lora",  # needs the original weights, and makes the router refuse unknown names for a while
    "guides/probe-and-steer",  # needs the original weights, and puts them back
    "guides/train",  # needs the original weights, and changes them
    "guides/share-gpus",
    "guides/update-weights",
    "guides/broadcast-weights",
    "guides/go-back",
]
DEFAULT_PORTS = {"router": 7400, "telemetry": 7401, "worker": 7410, "ui": 7470, "http": 7480}
# The scripts' own defaults are the usual ports, and minutes of work.
SCRIPT_FLAGS = {
    "clients/examples/grpo.py": "--router 127.0.0.1:7400 --steps 1",
    "clients/examples/probe.py": "--router 127.0.0.1:7400 --telemetry 127.0.0.1:7401 --functions 4",
}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    # Commands are pointed at these through the environment, and would otherwise dial the usual ports.
    options = [option for command in typer.main.get_command(app).commands.values() for option in command.params]
    assert all(option.allow_from_autoenv for option in options if option.name in ("router", "telemetry"))
    with up("--model", SMOLLM2, "--data-dir", tmp_path_factory.mktemp("data")) as started:
        yield started


@pytest.fixture(scope="module")
def ids(services):
    """What the manual's placeholders stand for."""
    options = {"max_tokens": 4, "seed": 1, "top_logprobs": 4, "capture": Capture(["resid_post"])}
    with Client(services.router) as client, TelemetryClient(services.telemetry) as store:
        [rollout] = client.generate(["The capital of France is"], **options)
        session = client.create_session(**options)
        turn = session.chat([{"role": "user", "content": "Hi"}]).rollout
        for each in (rollout, turn):
            store.read(each.request_id, "resid_post", layer=29, wait=60)
    return {"REQUEST_ID": rollout.request_id, "SESSION_ID": session.id}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with the files that the manual takes a reader to have."""
    from huggingface_hub import hf_hub_download

    (tmp_path / "checkpoint").symlink_to(Path(hf_hub_download(SMOLLM2, "config.json")).parent)
    (tmp_path / "clients").symlink_to(ROOT / "clients")
    (tmp_path / "prompts.txt").write_text("2 + 2 =\nThe capital of France is\n")
    (tmp_path / "prompts.csv").write_text("prompt,answer\nWhat is 2 + 2? Give only the number.,4\n")
    (tmp_path / "norms.sql").write_text(
        next(block.text for block in blocks("reference/sql") if block.language == "sql" and "{hook:" in block.text)
    )
    (tmp_path / "my-template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    monkeypatch.chdir(tmp_path)


def localized(text, addresses):
    """With our services' addresses for the usual ones. Any other address is a KeyError, and is never dialled."""
    return ADDRESS.sub(lambda found: addresses[found[0]], text)


def run_python(block, text, addresses, names):
    assert "Client()" not in text, "it would dial the default port"
    # The blank lines give a traceback the page's line numbers.
    exec(compile("\n" * block.line + localized(text, addresses), PAGES[block.page], "exec"), names)


def run_shell(text, addresses):
    """A service that the block starts takes over its usual address until the block ends."""
    with ExitStack() as started:
        for line in shell_lines(text):
            match words(localized(line, addresses)):
                case ["rolltap", "up", "--model", model] | ["rolltap", "up", "--model", model, "--ui-port", _] if (
                    model == SMOLLM2
                ):
                    pass  # the one that is running
                case ["rolltap", "up", *flags]:
                    started.enter_context(up(*flags))
                case ["rolltap", ("router" | "worker" | "telemetry" | "ui") as name, *flags]:
                    service = started.enter_context(process(name, *flags, "--port", 0))  # the last --port wins
                    addresses = {**addresses, f"127.0.0.1:{DEFAULT_PORTS[name]}": service.address}
                case ["python", script]:
                    run_line(f"{line} {SCRIPT_FLAGS[script]}", addresses)
                case _:
                    assert line.startswith("rolltap "), f"list it in CANNOT_RUN, or teach this test to run it: {line}"
                    run_line(line, addresses)


def run_line(line, addresses):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ROLLTAP_ROUTER": addresses["127.0.0.1:7400"],
        "ROLLTAP_TELEMETRY": addresses["127.0.0.1:7401"],
    }
    line = line.partition(" | jq ")[0]  # which the tests do not install
    subprocess.run(["bash", "-c", localized(line, addresses)], env=environment, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page) and page not in LAST] + LAST)
@pytest.mark.usefixtures("folder")
def test_page(page, services, ids):
    addresses = {
        f"127.0.0.1:{DEFAULT_PORTS[name]}": getattr(services, name) for name in ("router", "telemetry", "http")
    }
    names = {"__name__": "__main__"}
    for block in runnable(page):
        text = re.sub("|".join(ids), lambda found: ids[found[0]], block.text)
        if block.language == "python":
            run_python(block, text, addresses, names)
        else:
            run_shell(text, addresses)
    if page == "guides/probe-and-steer":  # what its text claims
        (_, first_reward, first_mood), *_, (_, last_reward, last_mood) = names["curve"]
        assert names["accuracy"] > 0.8 and last_reward > first_reward + 0.3 and last_mood > first_mood
        assert names["texts"][0] != names["texts"][-60]
