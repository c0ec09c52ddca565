import json
import subprocess
import sys

from tests.benchmarks.goals import GOALS
from tests.benchmarks.peers import ROOT


def test_the_check_fails_on_a_goal_that_is_missed_or_not_measured(tmp_path):
    def check(ratios):
        (file := tmp_path / "bench.json").write_text(json.dumps(ratios))
        command = [sys.executable, "-m", "tests.benchmarks.goals", file]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        return result.returncode, result.stderr.splitlines()

    assert check(GOALS) == (0, [])
    worse = GOALS | {"stream_vs_smg": 0.99}
    del worse["worker_vs_generate"]
    assert check(worse) == (1, ["stream_vs_smg: 0.990 is below the goal of 1", "worker_vs_generate: not measured"])
