import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support.canned import router
from tests.support.models import tiny_tokenizer
from tests.support.services import in_process

EXAMPLE = Path(__file__).parents[2] / "clients/examples/probe.py"


def test_the_labels_are_strings_and_comments():
    tokenizer = tiny_tokenizer()
    token_ids, labels = runpy.run_path(str(EXAMPLE))["labelled"](tokenizer, 'x="é#"#q\ny="""a\nb"""+1\n')
    assert tokenizer.decode([i for i, prose in zip(token_ids, labels, strict=True) if not prose]) == "x=\ny=+1\n"


@pytest.mark.slow
def test_the_probe_learns_from_a_tiny_model(tiny_llama, telemetry):
    with (
        in_process(serve(WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=telemetry))) as worker,
        router(f"grpc://{worker.address}", telemetry=telemetry) as address,
    ):
        flags = ["--model", tiny_llama, "--router", address, "--telemetry", telemetry, "--layer", "0"]
        printed = subprocess.check_output([sys.executable, EXAMPLE, *flags], text=True)
    print(printed)
    assert "Trained on 7680 tokens. Accuracy on 2560 tokens of 20 other modules" in printed
    most_common, _, probe = map(float, re.findall(r"([\d.]+)%", printed))
    assert probe > most_common
