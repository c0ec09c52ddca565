"""Stock SGLang and vLLM servers, launched as the manual says, and stand-ins for them that run the same model."""

from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import pytest

from tests.engines.processes import free_port, needs, running
from tests.support import reference, vllm
from tests.support.models import EOS
from tests.support.services import in_process
from tests.support.sglang import FakeSglang
from tests.support.templates import template_path

# The set-ups. vLLM's logprobs mode is fixed at launch, so each mode takes a server.
SGLANG, RAW, PROCESSED = "sglang", "vllm-raw", "vllm-processed"
KEY = "the-admin-key"
CONTEXT = 512


@dataclass
class Server:
    setup: str
    url: str
    long: int  # a rollout of this many tokens is still running when a test acts on it
    stand_in: object = None
    pid: int | None = None

    def hold_at(self, tokens):
        """A stand-in's rollouts stand still at this many tokens, so they can be short. A real server's run on."""
        if self.stand_in:
            self.stand_in.hold_at = tokens


def on(*setups, stand_ins=True):
    """Runs a test on the real server of each set-up, and on its stand-in."""
    real = [pytest.param((setup, True), id=setup, marks=needs(engine_of(setup))) for setup in setups]
    fake = [pytest.param((setup, False), id=f"{setup}-stand-in", marks=pytest.mark.slow) for setup in setups]
    return pytest.mark.parametrize("server", real + fake if stand_ins else real, indirect=True)


def engine_of(setup):
    return setup.partition("-")[0]


@contextmanager
def real(setup, model, folder, *, lora=False, **more_variables):
    if setup == SGLANG:
        ready, variables = "/ready", {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}
        command = [
            *("python", "-m", "sglang.launch_server", "--model-path", model, "--context-length", CONTEXT),
            *("--incremental-streaming-output", "--admin-api-key", KEY, "--enable-return-routed-experts"),
            *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
            *("--max-total-tokens", 4096, "--max-running-requests", 16, "--sleep-on-idle"),
        ]
    else:
        ready, variables = "/health", {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(lora))}
        command = [
            *("vllm", "serve", model, "--max-model-len", CONTEXT, "--logprobs-mode", _logprobs_mode(setup)),
            *("--enable-scale-out", "--max-logprobs", 129, "--enable-prompt-tokens-details"),
            *("--enable-return-routed-experts", "--enforce-eager", "-cc", '{"custom_ops":["none"]}'),
            *("--kv-cache-memory-bytes", 20_000_000, "--max-num-seqs", 16, "--chat-template", template_path("qwen3")),
        ]
    if lora:
        command += ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "qkv_proj", "o_proj"]
        command += ["--lora-backend", "torch_native"] if setup == SGLANG else ["--max-loras", 2]
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        try:
            return httpx2.get(url + ready, trust_env=False).status_code == 200
        except httpx2.TransportError:
            return False

    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    with running(
        engine_of(setup), command, folder / "server.log", stop_seconds=0, **variables, **more_variables
    ) as process:
        process.wait_for(is_ready)
        long = 200 if setup == SGLANG else 100  # a step of vLLM takes longer on a CPU
        yield Server(setup, url, long, pid=process.process.pid)


@contextmanager
def stand_in(setup, model):
    if setup == SGLANG:
        server = FakeSglang(model, incremental=True, context=CONTEXT, admin_key=KEY, forward=_Transformers())
        serving = server.listening()
    else:
        mode = _logprobs_mode(setup)
        server = vllm.StandIn(model, logprobs_mode=mode, routed_experts=True, context=CONTEXT, forward=_Transformers())
        serving = server.serve()
    with in_process(serving):
        yield Server(setup, server.url, long=12, stand_in=server)


def _logprobs_mode(setup):
    return f"{setup.partition('-')[2]}_logprobs"


class _Transformers:
    """The `forward` of a stand-in that really runs its weights."""

    end_tokens = (EOS,)
    is_greedy = False

    def logits(self, weights, token_ids):
        return reference.solo(weights, token_ids, [0]).logits[0]

    def experts(self, weights, token_ids):
        return reference.routed_experts(weights, token_ids)
