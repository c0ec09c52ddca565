"""Every backend takes its weights from a broadcast, whole or not at all."""

import pytest
import torch

from rolltap.client import RolltapError
from rolltap.v1.fleet_pb2 import GROUP_KIND_GLOO
from tests.support import reference
from tests.support.trainer_groups import broadcast_to, join_worker
from tests.worker.backends.test_updates import assert_serves


def test_a_broken_broadcast_and_then_a_whole_one(moe_worker, moe):
    state = reference.load(moe[1]).state_dict()
    trainer = join_worker(moe_worker, GROUP_KIND_GLOO, torch.device("cpu"))
    update = broadcast_to(moe_worker, trainer, state, count=4)
    assert_serves(moe_worker, moe[0], "0")  # while it waits for the fifth tensor
    trainer.close()
    with pytest.raises(RolltapError, match="lost the trainer's broadcast"):
        update.answer()
    assert_serves(moe_worker, moe[0], "0")

    trainer = join_worker(moe_worker, GROUP_KIND_GLOO, torch.device("cpu"))
    update = broadcast_to(moe_worker, trainer, state)
    assert [update.answer().received for _ in range(2)] == [True, False]
    update.step("COMMIT")
    trainer.close()
    assert_serves(moe_worker, moe[1], "new")
