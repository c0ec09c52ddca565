"""Loads a Hugging Face causal model, and runs it with an attention function that the caller supplies."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rolltap.serving.model import limits
from rolltap.serving.process.startup import StartupError, model_error
from rolltap.worker.config import DTYPES

# A function that runs a forward pass when called as `through(model, **inputs)`. Capture passes one that adds hooks.
Through: TypeAlias = Callable[..., Any]

ATTENTION_NAME = "rolltap"
# cuDNN's kernel is left out: it builds a plan for each new shape, and every step here has a new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# from_pretrained patches transformers' classes while it runs. Two calls at once can leave a patch in place, and every
# later model in the process then loads with its tied weights untied.
_LOADING = threading.Lock()

# Some models do not pass keyword arguments down to attention, so a context variable carries the step's function.
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return _attention.get()(module, query, key, value, attention_mask, **options), None


transformers.AttentionInterface.register(ATTENTION_NAME, _attend)


@contextmanager
def loading() -> Iterator[None]:
    """Wraps each `from_pretrained` call, to run one at a time and to refuse pickled weights.

    `use_safetensors` is not enough, because a config or an index file can still name a pickle.
    """

    def refuse(*_: object, **__: object) -> NoReturn:
        raise OSError("it has pickled weights, and only safetensors are loaded")

    with _LOADING, patch("torch.load", refuse):
        yield


def load_model(name: str, device_name: str, dtype_name: str, trust_remote_code: bool = False) -> Any:
    device = _find_device(device_name)
    if dtype_name not in DTYPES:
        raise StartupError(f"unknown --dtype {dtype_name!r}: choose one of {', '.join(DTYPES)}")
    if dtype_name == "auto" and device.type == "cpu":
        dtype_name = "float32"
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        with loading():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=dtype_name,
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
            )
    except Exception as failure:
        raise model_error(name, failure) from None
    model, report = loaded
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise StartupError(f"{name!r} has no weights for {min(missing)}: give --model a whole causal language model")
    model.skipped_tensors = frozenset(report["unexpected_keys"])  # an update may hold them too
    try:
        return model.to(device).eval()
    except torch.OutOfMemoryError:
        raise StartupError(f"{name!r} does not fit on {device}: choose another --device or --dtype") from None


def context_length(model: Any) -> int:
    """Returns the longest context that the worker serves.

    For `longrope` that is the original length. Past it the encoding of every position changes, which would invalidate
    every cached key.
    """
    ropes = limits.ropes(model.config.get_text_config()).values()
    switches = [each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope"]
    return int(min([limits.context_length(model.config), *switches]))


@torch.inference_mode()
def forward(
    model: Any,
    attention: Callable[..., Tensor],
    token_ids: list[int],
    positions: list[int],
    keep: list[int],
    through: Through = operator.call,
) -> Tensor:
    """Runs packed tokens as a batch of one, and returns the logits [len(keep), vocabulary] of the rows in `keep`."""
    inputs = torch.tensor(token_ids + positions + keep, device=model.device)
    ids, places, rows = inputs.split([len(token_ids), len(positions), len(keep)])
    previous = _attention.set(attention)
    try:
        with sdpa_kernel(KERNELS):
            output = through(
                model, input_ids=ids[None], position_ids=places[None], use_cache=False, logits_to_keep=rows
            )
    finally:
        _attention.reset(previous)
    logits: Tensor = output.logits[0]
    return logits


def device_works(device: torch.device) -> bool:
    """Whether the device still runs. After some faults, such as a failed kernel assertion, every CUDA call fails."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return False
    return True


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in choices:
        raise StartupError(f"torch finds no device {name!r} here: set --device to {' or '.join(choices)}")
    return torch.device(name)
