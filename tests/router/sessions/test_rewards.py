import pickle

import numpy as np
from numpy.testing import assert_array_equal

from rolltap.client import pad_samples
from tests.router.sessions.script import converse, user


def test_each_turn_keeps_its_own_reward(client, replica):
    session = client.create_session()
    messages, replies = converse(session, 3)
    first, _, third = (reply.rollout.request_id for reply in replies)
    session.chat([*messages[:2], user("Another way")])
    session.annotate(request_id=first, reward=9, metadata={"tool": "ls", "tries": 1})
    session.annotate(request_id=first, reward=0, metadata={"tries": 2})
    session.annotate(request_id=third, reward=0.5)
    session.annotate(request_id=third, metadata={"tool": "cat"})
    session.annotate(reward=-1, metadata={"passed": False})

    long, short = samples = pickle.loads(pickle.dumps(replica().samples(session.id)))
    own = [(0, {"tool": "ls", "tries": 2}), (None, {}), (0.5, {"tool": "cat"})]
    assert [(turn.reward, turn.metadata) for turn in long.turns] == own
    assert [(turn.reward, turn.metadata) for turn in session.turns()] == [*own, (None, {})]
    assert [turn.reward for turn in short.turns] == [0, None]

    batch = pad_samples(samples)
    assert (batch.rewards.tolist(), batch.session_rewards.tolist()) == ([0.5, 0], [-1, -1])
    counts = [len(reply.rollout.token_ids) for reply in replies]
    assert_array_equal(batch.turn_rewards[0][long.loss_mask == 1], np.repeat([0, np.nan, 0.5], counts))
    assert np.isnan(batch.turn_rewards[0][long.loss_mask == 0]).all()
    assert np.isfinite(batch.turn_rewards[1]).sum() == counts[0]


def test_a_turn_still_unpacks_into_five_values(client):
    session = client.create_session()
    rollout = session.chat([user("Hi")]).rollout
    [(request_id, parent, start, _, reason)] = session.turns()
    assert (request_id, parent, start, reason) == (rollout.request_id, None, len(rollout.prompt_token_ids), "stop")
    assert session.samples()[0].session_reward is None
