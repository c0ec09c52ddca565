"""Checks a folder of weights before a stock server loads it. These functions block.

A stock server loads in place, under the config that it was launched with. SGLang also keeps its old value for any
tensor that the folder lacks, and reports success. So the router compares the folder with the served checkpoint.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache
from safetensors import safe_open

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.model_settings import Settings
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.serving.model.checkpoints import FOLDER_FIELD, fingerprint, reading, shard_files
from rolltap.serving.model.lora import refuse_adapter_folder
from rolltap.serving.model.same_model import check_config

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte)\.weight")
_COMPARED_ROWS = 64
_BLOCK_ELEMENTS = 1 << 22
_FLOATS = ("F64", "F32", "F16", "BF16")
# Checkpoints differ in whether their names start with the base model's attribute.
_BASE_MODEL = re.compile(r"^(model|transformer)\.")
# Published checkpoints may hold buffers and a draft head, which trainers do not save and no logprob depends on.
_NOT_WEIGHTS = re.compile(r"\.inv_freq$|\.attn\.(masked_)?bias$|^mtp[._]")
_LAYER = re.compile(r"layers\.(\d+)\.")


class _Tensor(NamedTuple):
    name: str
    shape: list[int]
    file: Path | None = None


_Tensors: TypeAlias = Mapping[str, _Tensor]  # by name, without the base model's prefix


def check_folder(folder: str, kind: str, config: Any, launched: Settings, checkpoints: Sequence[str]) -> None:
    """Refuses a folder unless the router can read it and it holds the whole of the served model.

    Args:
        kind: The kind of the server.
        config: The served model's transformers config.
        launched: Its settings after the server's launch flags.
        checkpoints: Folders or Hub names of the served model. The first whose weights can be listed is the reference.
    """
    check_readable(folder, kind)
    refuse_adapter_folder(folder)
    check_config(folder, config, launched)
    with reading(folder):
        found = _in_folder(Path(folder))
        _check_tying(folder, config, found)
    _check_whole(found, served_tensors(kind, checkpoints), config)


def check_readable(folder: str, kind: str) -> None:
    if not os.access(folder, os.R_OK | os.X_OK) or not all(
        os.access(file, os.R_OK) for name in ("config.json", "tokenizer*") for file in Path(folder).glob(name)
    ):
        problem = f"the router cannot read {folder!r} to check it; mount it at the same path on the router's host"
        raise needs_backend(kind, FOLDER_FIELD, problem)


def check_values(folder: str, *, quantized: bool) -> None:
    """Refuses NaN, infinity and integer weights, all of which a stock server would load."""
    with reading(folder):
        _check_values(folder, fingerprint(folder), quantized)


@lru_cache(maxsize=2)  # every worker of an update asks about the same files
def _check_values(folder: str, _fingerprint: bytes, quantized: bool) -> None:
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                dtype, shape = tensor.get_dtype(), tensor.get_shape()
                if dtype.startswith(("I", "U", "BOOL")) and name.endswith(".weight") and not quantized:
                    raise invalid(FOLDER_FIELD, f"{name!r} is {dtype}, and the model's is floating-point")
                if dtype in _FLOATS and math.prod(shape):
                    rows = max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)
                    blocks = (tensor[at : min(at + rows, shape[0])] for at in range(0, shape[0], rows)) if shape else ()
                    if not all(np.isfinite(block).all() for block in blocks):
                        raise invalid(FOLDER_FIELD, f"{name!r} has values that are NaN or infinite")


def served_tensors(kind: str, checkpoints: Sequence[str]) -> _Tensors:
    for checkpoint in checkpoints:
        if served := _served(checkpoint):
            return served
    problem = (
        f"the router cannot list the served tensors in {checkpoints[0]!r}, to check the folder against them; "
        "give it the model's safetensors with --model"
    )
    raise needs_backend(kind, FOLDER_FIELD, problem)


def _check_whole(found: _Tensors, served: _Tensors, config: Any) -> None:
    layer_count = config.get_text_config().num_hidden_layers

    def is_needed(key: str) -> bool:
        is_draft_layer = (layer := _LAYER.match(key)) and int(layer[1]) >= layer_count
        return not (is_draft_layer or _NOT_WEIGHTS.search(key) or (key == _HEAD and _is_tied(config)))

    if missing := sorted(served[key].name for key in served.keys() - found.keys() if is_needed(key)):
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise invalid(FOLDER_FIELD, f"{missing[0]!r}{more} is missing")
    for key, tensor in found.items():
        if key in served and tensor.shape != served[key].shape:
            problem = f"{tensor.name!r} has the shape {tensor.shape}, and the model's has {served[key].shape}"
            raise invalid(FOLDER_FIELD, problem)


def _check_tying(folder: str, config: Any, found: _Tensors) -> None:
    """A server that ties the embeddings ignores `lm_head`, and one that does not would keep its old `lm_head`."""
    tied = _is_tied(config)
    if Path(folder, "config.json").exists():
        theirs = _is_tied(type(config).from_pretrained(folder, local_files_only=True))
        if theirs != tied:
            problem = f"its tie_word_embeddings is {theirs}, not {tied}; start new workers for this model"
            raise unsupported(FOLDER_FIELD, problem)
    embedding = next((tensor for key, tensor in found.items() if _EMBEDDING.fullmatch(key)), None)
    if tied and embedding and _HEAD in found and _first_rows(embedding) != _first_rows(found[_HEAD]):
        raise invalid(FOLDER_FIELD, f"{_HEAD!r} differs from {embedding.name!r}, and the model ties them")


def _is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def _first_rows(tensor: _Tensor) -> bytes:
    with safe_open(tensor.file, "numpy") as file:
        return bytes(file.get_slice(tensor.name)[: min(_COMPARED_ROWS, tensor.shape[0])].tobytes())


def _served(checkpoint: str) -> _Tensors | None:
    with suppress(Exception):  # a copy of the model need not have its weights, and the Hub may be out of reach
        return _in_checkpoint(checkpoint)
    return None


@lru_cache(maxsize=16)  # which also keeps the list if a trainer later overwrites the folder
def _in_checkpoint(checkpoint: str) -> _Tensors:
    if Path(checkpoint).is_dir():
        return _in_folder(Path(checkpoint))
    if isinstance(cached := try_to_load_from_cache(checkpoint, "config.json"), str):
        with suppress(FileNotFoundError):
            return _in_folder(Path(cached).parent)
    files = get_safetensors_metadata(checkpoint).files_metadata.values()  # this downloads only the headers
    return _by_key([_Tensor(name, list(info.shape)) for file in files for name, info in file.tensors.items()])


def _in_folder(folder: Path) -> _Tensors:
    if not (files := shard_files(folder, for_stock_server=True)):
        raise FileNotFoundError("it has no safetensors files")
    return _in_files(tuple((file, (status := file.stat()).st_ctime_ns, status.st_size) for file in files))


@lru_cache(maxsize=2)  # every worker of an update asks about the same files
def _in_files(files: tuple[tuple[Path, int, int], ...]) -> _Tensors:
    tensors: list[_Tensor] = []
    for path, *_ in files:
        with safe_open(path, "numpy") as file:
            tensors += [_Tensor(name, file.get_slice(name).get_shape(), path) for name in file.keys()]  # noqa: SIM118
    return _by_key(tensors)


def _by_key(tensors: Sequence[_Tensor]) -> _Tensors:
    keyed: dict[str, _Tensor] = {}
    for tensor in tensors:
        if keyed.setdefault(_BASE_MODEL.sub("", tensor.name), tensor) is not tensor:
            raise ValueError(f"{tensor.name!r} is in two files")
    return keyed
