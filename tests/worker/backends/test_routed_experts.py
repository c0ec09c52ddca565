"""Routed experts equal a solo pass, however the positions were computed."""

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
    for start in (0, 20):
        tokens = prompt(35) + first.tokens + prompt(4, start)
        for result in moe_worker.run(routed(tokens, start, max_tokens=3)):
            assert 32 <= result.chunks[-1].cached_tokens <= 37  # a backend may cache whole pages only
            assert_replay(moe_worker.model, tokens, result, start)
