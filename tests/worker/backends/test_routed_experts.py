"""Routed experts equal a solo pass, however the positions were computed."""

from rolltap.v1.worker_pb2 import ServeResponse
from tests.worker.harness import assert_replay, prompt, submission


def routed(tokens, start, **options):
    return submission(tokens, n=2, outputs={"routed_experts": True, "routed_experts_start": start}, **options)


def test_rows_of_overlapping_requests_with_chunked_prefill(moe_worker):
    assert moe_worker.describe().capabilities.experts_per_token == 2
    cases = [(1, 0, 4), (37, 3, 3), (5, 0, 6), (9, 9, 3), (4, 4, 1)]
    messages = [routed(prompt(length), start, max_tokens=count, stream=length == 5) for length, start, count in cases]
    moe_worker.call.send(*messages)
    for message, (length, start, _) in zip(messages, cases, strict=True):
        for result in moe_worker.wait(message):
            assert_replay(moe_worker.model, prompt(length), result, start)


def test_a_cached_prefix_leaves_no_hole(moe_worker):
    [first] = moe_worker.run(submission(prompt(35), max_tokens=3))  # asks for no rows
    for start, computed in ((0, 37), (20, 38)):  # the first round consumes the last of `first.tokens`
        tokens = prompt(35) + first.tokens + prompt(4, start)
        for result in moe_worker.run(routed(tokens, start, max_tokens=3)):
            assert 32 <= result.chunks[-1].cached_tokens <= computed  # a backend may cache whole pages only
            assert_replay(moe_worker.model, tokens, result, start)


def test_the_rollouts_of_a_prompt_share_one_copy_of_its_rows(moe_worker):
    message = moe_worker.submit(submission(prompt(60), n=8, max_tokens=1, outputs={"routed_experts": True}))
    results, sent = [moe_worker.call.results[rollout.key] for rollout in message.rollouts], 0
    while not all(result.ended for result in results):
        moe_worker.call.read(data := next(moe_worker.call.replies))
        sent += len(ServeResponse.FromString(data).payload)
    for result in results:
        assert_replay(moe_worker.model, prompt(60), result, 0)
    row = results[0]["routed_experts"][0].nbytes
    assert sent == 59 * row + 8 * (row + 8)  # each rollout also has the last row, a token and a logprob
