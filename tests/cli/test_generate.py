"""`rolltap generate`, against a router and a canned worker."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from rolltap._wire.errors import error
from rolltap.cli.commands.generate.flags import capture_of
from rolltap.cli.main import app
from rolltap.client import Capture, Client
from tests.support.canned import CannedWorker, canned_arrays, router
from tests.support.models import VOCAB_SIZE
from tests.support.services import eventually, in_process, run

STUCK, FAILING = 5, 6  # first tokens of prompts


class Worker(CannedWorker):
    async def _run(self, submission, rollout, replies):
        first = np.frombuffer(submission.prompt_token_ids.data, np.int32)[0]
        if first == STUCK:
            await asyncio.Event().wait()
        while first == FAILING and not self.failure:
            await asyncio.sleep(0.01)
        await super()._run(submission, rollout, replies)


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    with in_process(Worker(tiny_llama).listening()) as worker, router(worker, chat_template=template) as address:
        yield worker, address


@pytest.fixture
def worker(fleet):
    fleet[0].submissions.clear()
    fleet[0].failure = None
    return fleet[0]


@pytest.fixture
def generate(fleet, worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(asyncio, "run", run)  # grpc.aio wants the one loop of this process

    def invoke(*arguments, lines=()):
        text = "".join(json.dumps(line) + "\n" for line in lines)
        return CliRunner().invoke(app, ["generate", "--router", fleet[1], *map(str, arguments)], input=text)

    return invoke


def records(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_a_routers_template_variables_in_the_environment_do_not_need_chat(generate, monkeypatch):
    monkeypatch.setenv("ROLLTAP_CHAT_TEMPLATE_KWARGS", '{"enable_thinking": false}')
    assert len(records(generate("Hello", "--max-tokens", 1).stdout)) == 1
    assert "need --chat" in generate("Hello", "--chat-template-kwargs", "{}").output


def test_results_are_exact_valid_and_in_order(generate, worker):
    lines = [{"prompt": [10 + index, 3], "id": index} for index in range(40)]
    flags = ["--n", 2, "--max-tokens", 3, "--top-logprobs", 2, "--seed", 7, "--concurrency", 3]
    results = records(generate("-", *flags, lines=lines).stdout)
    expected = [(index + 1, {"id": index}, sample) for index in range(40) for sample in (0, 1)]
    assert [(r["line"], r["fields"], r["sample"]) for r in results] == expected
    for result in results:
        for name, array in canned_arrays(result["prompt"], result["sample"], 3, 2).items():
            assert np.array(result[name], array.dtype).tobytes() == array.tobytes()
    assert len({result["request_id"] for result in results}) == 80
    assert {submission.sampling.seed for submission in worker.submissions} == {7}


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_repeated_prompt_gets_other_noise_whatever_the_concurrency_or_a_resume(generate, worker, monkeypatch, chat):
    def script(submission, _):
        return np.random.default_rng(abs(submission.sampling.seed)).integers(3, VOCAB_SIZE, 8).tolist()

    monkeypatch.setattr(worker, "script", script)
    lines, flags = [{"prompt": text} for text in "abaa"], ["-", *chat, "--seed", 7]
    first, other, *repeats = whole = [r["token_ids"] for r in records(generate(*flags, lines=lines).stdout)]
    assert first == other  # the worker, and not the command, tells different prompts apart
    assert len({*map(tuple, [first, *repeats])}) == 3

    generate(*flags, "--output", "out.jsonl", lines=lines[:3])
    generate(*flags, "--output", "out.jsonl", "--resume", "--concurrency", 1, lines=lines)
    assert [result["token_ids"] for result in records(Path("out.jsonl").read_text())] == whole


def test_flags_reach_the_worker(generate, worker):
    flags = "--temperature 0.5 --top-k 4 --logit-bias 9=-inf --stop-token-ids 7,8 --sampling-mask support"
    [result] = records(generate("a", *flags.split(), "--routed-experts").stdout)
    sampling = worker.submissions[0].sampling
    assert (sampling.temperature, sampling.top_k, dict(sampling.logit_bias)) == (0.5, 4, {9: -np.inf})
    assert {7, 8} <= set(sampling.stop_token_ids)
    assert result["sampling_mask"]["offsets"][-1] == len(result["sampling_mask"]["ids"])
    assert len(result["routed_experts"]) == len(result["prompt_token_ids"]) + len(result["token_ids"]) - 1


def test_capture_flags_make_a_capture():
    expected = Capture(["q", "k", "v"], "0,2", tokens=range(1, 5), fraction=0.5, dtype="float16", allow_recompute=True)
    assert capture_of(["q, k", "v"], "0,2", "1:5", 0.5, "float16", True) == expected


def test_chat_gives_what_the_client_gets(generate, fleet):
    user = {"role": "user", "content": "hi"}
    with Client(fleet[1]) as client:
        reply = client.chat([{"role": "system", "content": "be brief"}, user])
    results = records(generate("-", "--chat", "--system", "be brief", lines=[{"messages": [user]}, "hi"]).stdout)
    expected = (reply.message, reply.rollout.prompt_token_ids.tolist())
    assert [(result["message"], result["prompt_token_ids"]) for result in results] == [expected] * 2


def test_a_bad_line_stops_it_before_any_work(generate, worker, tmp_path):
    result = generate("-", "--output", "out", lines=[[10], {"id": 2}])
    assert "standard input, line 2: there is no 'prompt'" in str(result.exception)
    assert not worker.submissions and not (tmp_path / "out").exists()


def test_a_refused_prompt_is_named_and_the_others_go_on(generate):
    result = generate("-", lines=[[10], [VOCAB_SIZE], [11]])
    assert [record["line"] for record in records(result.stdout)] == [1, 3]
    assert "line 2 was refused" in result.stderr
    assert "1 of 3 prompts were refused" in str(result.exception)


def test_an_output_is_replaced_only_on_request_and_by_results(generate, tmp_path):
    output = tmp_path / "out"
    output.write_text("old")
    assert "--overwrite" in str(generate("a", "--output", output).exception)
    assert "temperature" in str(generate("a", "--output", output, "--overwrite", "--temperature", -1).exception)
    assert "file of prompts" in str(generate("--file", output, "--output", output, "--overwrite").exception)
    assert output.read_text() == "old"
    generate("a", "--output", output, "--overwrite")
    assert [record["prompt"] for record in records(output.read_text())] == ["a"]


def test_resuming_adds_only_what_is_missing(generate, worker, tmp_path):
    output, prompts = tmp_path / "out", [[10], [11], [12]]
    flags = ["-", "--output", output, "--resume", "--n"]
    generate(*flags, 2, lines=prompts)
    whole = output.read_text().splitlines(keepends=True)
    output.write_text("".join(whole[2:5]) + whole[5][:30])  # the first prompt is missing, and the last is torn
    assert "other prompts" in str(generate(*flags, 2, lines=prompts[::2]).exception)
    assert "--n 1" in str(generate(*flags, 1, lines=prompts).exception)
    assert generate(*flags, 2, lines=prompts).exit_code == 0
    assert output.read_text().startswith("".join(whole[2:4]))
    assert [record["index"] for record in records(output.read_text())] == [1, 1, 0, 0, 2, 2]


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (["--temperature", 0.7], "with --temperature 0.5, and this run has --temperature 0.7"),
        (["--chat"], "with no --chat, and this run has --chat"),
        (["--logit-bias", "8=1"], "with --logit-bias"),
        (["--label", "run=a"], "with no --label, and this run has --label {'run': 'a'}"),
        (["--entropy"], "with no --entropy, and this run has --entropy"),
    ],
)
def test_resuming_with_other_options_is_refused(generate, tmp_path, changed, problem):
    output = tmp_path / "out"
    flags = [
        "--file",
        "-",
        "--format",
        "jsonl",
        "-o",
        output,
        "--resume",
        "--temperature",
        0.5,
        "--logit-bias",
        "9=-inf",
    ]
    generate(*flags, lines=["a"])
    first = output.read_text()
    assert problem in str(generate(*flags, *changed, lines=["a", "b"]).exception)
    assert output.read_text() == first
    assert generate(*flags, "--concurrency", 1, lines=["a", "b"]).exit_code == 0
    assert [record["prompt"] for record in records(output.read_text())] == ["a", "b"]


def test_resuming_results_that_hold_no_options_says_so(generate, tmp_path):
    [record] = records(generate("-", lines=[[10]]).stdout)
    del record["options"]
    (tmp_path / "out").write_text(json.dumps(record) + "\n")
    assert "cannot be checked" in generate("-", "--output", "out", "--resume", lines=[[10], [11]]).stderr
    assert [record["index"] for record in records((tmp_path / "out").read_text())] == [0, 1]


def test_only_the_owner_can_read_the_results(generate, tmp_path):
    output = tmp_path / "out"
    generate("a", "--output", output)
    assert output.stat().st_mode & 0o777 == 0o600
    output.chmod(0o644)
    generate("b", "--output", output, "--overwrite")
    assert output.stat().st_mode & 0o777 == 0o600


def test_messages_in_a_table_make_the_chat_that_json_makes(generate, tmp_path):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    (tmp_path / "in.tsv").write_text(f"prompt\n{json.dumps(messages)}\n")
    [from_table] = records(generate("--file", "in.tsv", "--chat").stdout)
    [from_json] = records(generate("-", "--chat", lines=[{"prompt": messages}]).stdout)
    assert from_table["prompt_token_ids"] == from_json["prompt_token_ids"]


def test_a_failure_keeps_what_finished_behind_a_slow_prompt(generate, worker):
    async def fail_the_last():
        while len(worker.submissions) < 4:
            await asyncio.sleep(0.01)
        worker.failure = error("WORKER_FAILED", "out of memory")

    failing = run(_started(fail_the_last()))
    result = generate("-", "--concurrency", 2, lines=[[STUCK], [10], [11], [FAILING]])
    assert failing.done()
    assert [record["line"] for record in records(result.stdout)] == [2, 3]
    assert "stopped at line 4" in str(result.exception) and "2 of 4" in str(result.exception)


async def _started(coroutine):
    return asyncio.create_task(coroutine)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_what_finished(fleet, worker, tmp_path, stop):
    (tmp_path / "in.jsonl").write_text(f"[{STUCK}]\n[10]\n[11]\n[{STUCK}]\n")
    as_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*as_background_job, sys.executable, "-m", "rolltap.cli", "generate", "--router", fleet[1]]
    command += ["--concurrency", "2"]
    with subprocess.Popen([*command, "--file", tmp_path / "in.jsonl"], stdout=subprocess.PIPE, text=True) as child:
        eventually(lambda: len(worker.submissions) == 4)
        child.send_signal(stop)
        assert [record["line"] for record in records(child.communicate()[0])] == [2, 3]
    assert child.returncode == 130
    eventually(lambda: not worker.running)
