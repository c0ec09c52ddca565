"""Ten times the data takes no more memory. `pytest -m slow -s` prints the figures."""

import json
import shutil
import subprocess
import sys

import pytest

from rolltap.v1.telemetry_pb2 import WriteRequest
from tests.telemetry.messages import HOOK, batch, record, values

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux")]

ROWS, WIDTH = 2048, 1024  # 8 MiB
# A child inherits its parent's peak, so a small process stands between pytest and the command.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@pytest.fixture(scope="module")
def cases(new_run):
    """{what grows: [(request ids, rows) for 32 MiB, and for 320 MiB]}. All read the rows of one long request."""
    run, block = new_run(), values(ROWS, WIDTH)
    long = f"{run.model}-long"
    for start in range(0, 40 * ROWS, ROWS):
        run.stub.Write(WriteRequest(batches=[batch(long, block, start)]))
    run.stub.Write(WriteRequest(records=[record(long, 40 * ROWS)]))

    def sharing(count, length):
        names = [f"{run.model}-{length}-{index}" for index in range(count)]
        shared = [{"request_id": long, "start": 0, "end": length}]
        run.stub.Write(WriteRequest(records=[record(name, length, shared=shared) for name in names]))
        return names, count * length

    many, rows = sharing(160, ROWS // 4)
    return {
        "requests": [(many[:16], rows // 10), (many, rows)],
        "length": [sharing(1, 4 * ROWS), ([long], 40 * ROWS)],
    }


@pytest.mark.parametrize("grows", ["requests", "length"])
@pytest.mark.parametrize("form", ["safetensors", "parquet"])
def test_the_commands_peak_does_not_grow(telemetry, cases, tmp_path, form, grows):
    peaks, out = [], tmp_path / "out"
    for ids, rows in cases[grows]:
        command = [sys.executable, "-m", "rolltap.cli", "export", *ids, "--hook", HOOK, "--format", form]
        printed = subprocess.check_output([sys.executable, "-c", PEAK, *command, "--telemetry", telemetry, "-o", out])
        peaks.append(int(printed.split()[-1]) / 1024)
        assert json.loads((out / "_manifest.json").read_text())["series"][0]["rows"] == rows
        shutil.rmtree(out)
    print(f"{form}, {grows}: {peaks[0]:.0f} MiB for 32 MiB, {peaks[1]:.0f} MiB for 320 MiB")
    assert peaks[1] < peaks[0] + 32  # the allocators' noise, against 288 MiB more data
