"""Random agents, which branch, retry, resend and change replicas, against a tree that is kept in plain lists."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.client import Client
from tests.router.sessions.script import user
from tests.support.canned import canned_rows, router
from tests.support.templates import template_path

STEP = st.fixed_dictionaries(
    {
        "after": st.none() | st.integers(0, 30),  # a turn, counted back from the newest
        "question": st.sampled_from(["Why?", "How?"]),
        "n": st.integers(1, 2),
        "reward": st.none() | st.integers(0, 9),
        "replica": st.integers(0, 1),
        "resend": st.booleans(),
    }
)


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    question: str
    step: int
    reply: object
    reward: int | None

    @property
    def path(self):
        return [*(self.parent.path if self.parent else []), self]

    @property
    def history(self):
        return [message for node in self.path for message in (user(node.question), node.reply.message)]

    @property
    def tokens(self):
        return [*self.reply.rollout.prompt_token_ids, *self.reply.rollout.token_ids]


@pytest.fixture(scope="module")
def replicas(worker, tmp_path_factory):
    shared = {"chat_template": template_path("qwen3"), "data_dir": tmp_path_factory.mktemp("sessions")}
    with ExitStack() as stack:
        yield [stack.enter_context(Client(stack.enter_context(router(worker, **shared)))) for _ in range(2)]


def expected_samples(nodes, include_retried):
    trained = set()
    for leaf in nodes:
        retried = any((n.parent, n.question) == (leaf.parent, leaf.question) and n.step > leaf.step for n in nodes)
        if any(node.parent is leaf for node in nodes) or (retried and leaf.reward is None and not include_retried):
            continue
        loss, logprobs, reward = [0] * len(leaf.tokens), [0.0] * len(leaf.tokens), None
        for node in leaf.path:
            for at, logprob in zip(count(len(node.reply.rollout.prompt_token_ids)), node.reply.rollout.logprobs):
                loss[at], logprobs[at] = int(node not in trained), float(logprob)
            reward = reward if node.reward is None else node.reward
        trained.update(leaf.path)
        yield leaf.tokens, loss, logprobs, canned_rows(leaf.tokens[:-1]).tolist(), reward


@settings(max_examples=settings().max_examples // 4)
@given(steps=st.lists(STEP, min_size=3, max_size=10))
def test_turns_and_samples_follow_the_tree(worker, replicas, steps):
    name = replicas[0].create_session(routed_experts=True).id
    sessions, nodes = [client.session(name) for client in replicas], []
    for number, step in enumerate(steps):
        parent = nodes[-1 - step["after"] % len(nodes)] if nodes and step["after"] is not None else None
        messages = [*(parent.history if parent else []), user(step["question"])]
        worker.says = f"Answer {number}.{{}}<|im_end|>"
        call, session = {"n": step["n"], "idempotency_key": str(number)}, sessions[step["replica"]]
        choices = session.chat(messages, **call).choices
        assert [each.message["content"] for each in choices] == [f"Answer {number}.{i}" for i in range(step["n"])]
        if step["resend"]:
            again = sessions[1 - step["replica"]].chat(messages, **call).choices
            assert [each.rollout.request_id for each in again] == [each.rollout.request_id for each in choices]
        for choice in choices:
            nodes.append(Node(parent, step["question"], number, choice, step["reward"]))
            assert not parent or nodes[-1].tokens[: len(parent.tokens)] == parent.tokens
            if step["reward"] is not None:
                session.annotate(reward=step["reward"], request_id=choice.rollout.request_id)

    ids = {node: node.reply.rollout.request_id for node in nodes}
    for session, include_retried in zip(sessions, (False, True), strict=True):
        turns = [(turn.request_id, turn.parent_request_id or None, turn.end) for turn in session.turns()]
        assert turns == [(ids[node], ids.get(node.parent), len(node.tokens)) for node in nodes]
        samples = [
            (s.token_ids.tolist(), s.loss_mask.tolist(), s.logprobs.tolist(), s.routed_experts.tolist(), s.reward)
            for s in session.samples(include_retried=include_retried)
        ]
        assert samples == list(expected_samples(nodes, include_retried))
