"""A trainer whose weights FSDP shards over two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.updating import assert_serves


@pytest.mark.slow
def test_every_rank_makes_the_same_call_and_gets_the_same_outcome(fleet, stack, tiny_llama, tmp_path):
    trainer, saved = Path(__file__).with_name("fsdp_trainer.py"), str(tmp_path / "saved")
    ranks = []
    for rank in "01":
        command = [sys.executable, "-P", trainer, rank, tmp_path / "store", fleet.address, tiny_llama, saved]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        ranks.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)))
        stack.callback(ranks[-1].kill)
    first, second = (json.loads(each.communicate()[0].splitlines()[-1]) for each in ranks)
    assert [each.returncode for each in ranks] == [0, 0]
    assert "the iterator's first tensor is not" in first.pop(4) and second.pop(4) is None
    assert first == second
    streamed, refused, refused_broadcast, no_model, broadcast, total = first
    assert (streamed, broadcast, total) == (1, 2, 2)
    assert "NaN" in refused and "NaN" in refused_broadcast and "absent" in no_model
    assert_serves(fleet, saved, "broadcast", 2)
