"""Real workers that die, pause and take new weights."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from rolltap.client import Capture, Client, RolltapError, TelemetryClient
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.services import in_process, process, run_command

MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def worker_here(stack, model, **settings):
    server = stack.enter_context(in_process(serve(WorkerConfig(model, port=0, device="cpu", **settings))))
    return f"grpc://{server.address}"


@pytest.mark.slow
def test_killing_one_of_two_workers_under_load_loses_nothing(tiny_moe, tmp_path):
    with ExitStack() as stack:
        # The telemetry service starts after the kill, so every row that the doomed worker captured dies with it.
        with process("telemetry", "--data-dir", tmp_path) as service:
            telemetry = service.address
        doomed = stack.enter_context(
            process("worker", "--model", tiny_moe, "--device", "cpu", "--telemetry", telemetry)
        )
        urls = [f"grpc://{doomed.address}", worker_here(stack, tiny_moe, telemetry=telemetry)]
        client = stack.enter_context(Client(stack.enter_context(router(*urls, telemetry=telemetry))))
        prompts = [list(range(3, 3 + length)) for length in (3, 40, 9, 21)]
        options = {"n": 2, "seed": 1, "ignore_eos": True, "routed_experts": True, "top_logprobs": 4}
        options["capture"] = Capture(["resid_post"], [1])
        finished = client.generate(prompts, max_tokens=3, **options)
        with ThreadPoolExecutor() as pool:
            call = pool.submit(client.generate, prompts, max_tokens=200, **options)
            stream = client.stream(prompts, max_tokens=200, **options)
            pieces = [next(stream) for _ in range(160)]
            assert all(each.load for each in client.workers())
            doomed.process.kill()
            pieces += stream
        assert [each.state for each in client.workers() if each.url == urls[0]] == ["down"]

        stack.enter_context(process("telemetry", "--data-dir", tmp_path, port=telemetry.rpartition(":")[2]))
        store = stack.enter_context(TelemetryClient(telemetry))
        moved = []
        for rollout in [*finished, *call.result()]:
            prompt, tokens = rollout.prompt_token_ids, rollout.token_ids
            alone = reference.solo(tiny_moe, prompt, tokens)
            reference.assert_logprobs(
                alone.logprobs(), tokens, rollout.logprobs, rollout.top_token_ids, rollout.top_logprobs
            )
            experts = reference.routed_experts(tiny_moe, [*prompt, *tokens[:-1]])
            np.testing.assert_array_equal(np.sort(rollout.routed_experts), np.sort(experts))
            reference.assert_close(store.read(rollout.request_id, "resid_post", 1, wait=60), alone.resid_post[1])
            moved.append(store.request(rollout.request_id).workers == urls)
        assert (sum(moved[:8]), 0 < sum(moved[8:]) < 8) == (4, True)
        lost = finished[moved.index(True)]
        assert store.recomputed(lost.request_id, "resid_post", 1) == [range(len(lost.prompt_token_ids) + 2)]

        for rollout in call.result():  # the same seed, streamed
            own = [piece for piece in pieces if piece.index == rollout.index]
            assert [token for piece in own for token in piece.token_ids] == rollout.token_ids.tolist()
            assert sum(len(piece.routed_experts) for piece in own) == len(rollout.routed_experts)
            reference.assert_close(
                store.read(own[0].request_id, "resid_post", 1, wait=60), store.read(rollout.request_id, "resid_post", 1)
            )


def test_an_aborted_rollout_continues_with_the_rows_that_it_lacks(moe_worker):
    with router(moe_worker) as address, Client(address) as client:
        options = {"temperature": 0, "ignore_eos": True, "routed_experts": True}
        stream = client.stream([[5, 6, 7]], **options)
        pieces = [next(stream), next(stream)]
        client.abort(pieces[0].request_id)
        pieces += stream
        assert pieces[-1].finish_reason == "abort"
        so_far = [5, 6, 7, *(token for piece in pieces for token in piece.token_ids)]
        [rest] = client.generate([so_far], max_tokens=2, routed_experts_start=len(so_far) - 1, **options)
        [whole] = client.generate([[5, 6, 7]], max_tokens=len(so_far) - 1, **options)
    assert [*so_far[3:], *rest.token_ids] == whole.token_ids.tolist()
    np.testing.assert_array_equal(np.concatenate([r.routed_experts for r in [*pieces, rest]]), whole.routed_experts)


@pytest.mark.parametrize("form", ["folder", "state_dict"])
def test_weights_change_in_mid_request(tiny_moe, tmp_path, form):
    new = tiny_model(tmp_path, "qwen3_moe", seed=1, **MOE)
    with ExitStack() as stack:
        address = stack.enter_context(router(worker_here(stack, tiny_moe), worker_here(stack, tiny_moe)))
        client = stack.enter_context(Client(address, retry_seconds=0))
        prompt = list(range(3, 60))
        stream = client.stream([prompt], ignore_eos=True, routed_experts=True, seed=2)
        pieces = [next(stream) for _ in range(3)]
        client.pause("keep")
        results = client.update_weights(new if form == "folder" else reference.load(new).state_dict(), version="new")
        assert [result.error for result in results] == [None, None]
        client.resume()
        while pieces[-3].weight_versions[0].version == "0":
            pieces.append(next(stream))
        stream.close()

        tokens = [piece.token_ids[0] for piece in pieces]
        old = np.array([piece.weight_versions[0].version == "0" for piece in pieces])
        logprobs, rows = (np.concatenate([getattr(p, name) for p in pieces]) for name in ("logprobs", "routed_experts"))
        for model, own in ((tiny_moe, old), (new, ~old)):
            expected = reference.solo(model, prompt, tokens).logprobs()[range(len(tokens)), tokens]
            reference.assert_close(logprobs[own], expected[own])
            own_rows = np.concatenate([own[:1].repeat(len(prompt) - 1), own])
            experts = reference.routed_experts(model, [*prompt, *tokens[:-1]])
            np.testing.assert_array_equal(np.sort(rows[own_rows]), np.sort(experts[own_rows]))

        client.flush_cache()
        [fresh] = client.generate([prompt], max_tokens=2)
        assert (fresh.cached_tokens, fresh.weight_versions[0].version) == (0, "new")
        with pytest.raises(RolltapError, match="2 of 2 workers failed"):
            client.update_weights(tmp_path / "missing", version="newer")
        assert client.generate([prompt], max_tokens=1)[0].weight_versions[0].version == "new"
        if form == "folder":
            assert run_command("workers", "--router", address).stdout.count("serving") == 2


@pytest.mark.slow
def test_the_grpo_example_pushes_weights_and_matches_the_sampler(tiny_llama):
    example = Path(__file__).parents[2] / "clients/examples/grpo.py"
    with ExitStack() as stack:
        address = stack.enter_context(router(worker_here(stack, tiny_llama)))
        command = [sys.executable, example, "--router", address, "--model", tiny_llama, "--steps", "3"]
        gaps = re.findall(r"logprob gap (\S+)", subprocess.check_output(command, text=True))
        assert [float(gap) < 1e-3 for gap in gaps] == [True] * 3
        assert [each.weight_version for each in stack.enter_context(Client(address)).workers()] == ["step-2"]
