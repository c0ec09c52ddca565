"""A tiny random Qwen3 that often calls a tool, and a router in front of it."""

from contextlib import contextmanager

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rolltap.client import Client
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support.canned import router
from tests.support.models import SMALL, tiny_tokenizer
from tests.support.reference import assert_logprobs, solo
from tests.support.services import in_process
from tests.support.templates import family_tokenizer, template_path

# One token, so that a random model can make a whole call.
TOOL_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call>'


def add(a: int, b: int) -> str:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return str(a + b)


def save_policy(folder, model_type="qwen3", seed=0, markers=True, **overrides):
    """With `markers`, <tool_call> and its like are tokens. transformers' parser then takes only those for markers."""
    tokenizer = family_tokenizer("qwen3") if markers else tiny_tokenizer()
    tokenizer.chat_template = template_path("qwen3").read_text()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"})
    tokenizer.add_tokens([TOOL_CALL])
    settings = {**SMALL, "head_dim": 8, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings, **overrides))
    with torch.no_grad():  # a constant coordinate of the residual stream acts as a bias on the two tokens
        model.model.embed_tokens.weight[:, 0] = 3
        model.lm_head.weight[:, 0] = 0
        favoured = [tokenizer.convert_tokens_to_ids(TOOL_CALL), tokenizer.eos_token_id]
        model.lm_head.weight[favoured] = 0
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
                weight[..., 0, :] = 0
        model.lm_head.weight[favoured, 0] = 5 / model.model(torch.arange(100)[None]).last_hidden_state[..., 0].mean()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextmanager
def served(folder, **settings):
    """Yields a client of a router with one worker. It has the router's `address`, and the `url` of its HTTP port."""
    with (
        in_process(serve(WorkerConfig(folder, port=0, device="cpu", telemetry=settings.get("telemetry")))) as worker,
        router(f"grpc://{worker.address}", model=folder, http_port=0, health_interval=1, **settings) as address,
        Client(address) as client,
    ):
        client.address, client.url = str(address), f"http://{address.http}"
        yield client


def save_adapter(policy, folder):
    """Saves a random adapter. Returns its folder, and that of the policy with the adapter merged into it."""
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(policy), config)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    return str(folder / "adapter"), str(folder / "merged")


def assert_sampled(folder, prompt_ids, token_ids, logprobs, temperature=1.0):
    """The logprobs are those of a plain forward pass."""
    expected = solo(folder, prompt_ids, token_ids).logprobs(temperature)
    assert_logprobs(expected, list(token_ids), torch.as_tensor(logprobs).numpy())
