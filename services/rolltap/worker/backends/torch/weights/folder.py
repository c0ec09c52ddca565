"""Stages new weights from a folder of safetensors files on the worker's host."""

import copy
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from rolltap._wire.errors import invalid
from rolltap._wire.module_names import unwrapped
from rolltap.serving.model.checkpoints import FOLDER_FIELD, reading, shard_files
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.worker.backends.shared.tensor_names import TensorNames
from rolltap.worker.backends.shared.weights import check_folder, check_name_and_shape, some_names
from rolltap.worker.backends.torch.model import loading
from rolltap.worker.backends.torch.weights.staging import StagedWeights


def stage_folder(model: Any, folder: str, tokenizer_check: TokenizerCheck | None = None) -> StagedWeights:
    field, names = FOLDER_FIELD, TensorNames(model, model.skipped_tensors)
    with reading(folder):
        check_folder(folder, model.config, tokenizer_check)
        shapes = _read_shapes(model, Path(folder), field)
        _check_pieces(names, shapes, field)
        wrapped = any(unwrapped(name) != name and names.find(name) != name for name in shapes)
        # Only transformers knows how a checkpoint's tensors are renamed and fused. It gets the served model's config,
        # so that the folder's config cannot make it load a larger model.
        with loading():
            loaded, report = type(model).from_pretrained(
                None if wrapped else folder,
                state_dict=_unwrapped_tensors(Path(folder), field) if wrapped else None,
                config=copy.deepcopy(model.config),
                dtype=model.dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )

    staging = StagedWeights(model, field)
    for name, shape, _ in sorted(report["mismatched_keys"]):
        staging.check(name, shape)
    if unknown := sorted(name for name in report["unexpected_keys"] if not names.is_skipped(name)):
        raise invalid(field, f"the model has no tensor {some_names(unknown)}")
    values = {name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]}
    del loaded  # so that each tensor is freed once it is staged
    for name in list(values):
        staging.add(name, values.pop(name).clone())  # the original may be a view of a file, which may change
    staging.check_whole()
    return staging


def _read_shapes(model: Any, folder: Path, field: str) -> dict[str, list[int]]:
    """Reads each tensor's shape from the headers of the files that transformers will load.

    It refuses integers for a floating-point weight, which transformers would cast.
    """
    own = model.state_dict()
    all_floats = all(value.is_floating_point() for value in own.values())
    shapes: dict[str, list[int]] = {}
    for file in shard_files(folder):
        with safe_open(file, "pt") as tensors:
            found = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
            for name in found:
                dtype = tensors.get_slice(name).get_dtype()
                if not dtype.startswith(("F", "BF")) and (own[name].is_floating_point() if name in own else all_floats):
                    raise invalid(field, f"{name!r} is {dtype}, and the model's is floating-point")
        if repeated := sorted(found.keys() & shapes.keys()):
            raise invalid(field, f"{some_names(repeated)} is in two shards")
        shapes |= found
    return shapes


def _unwrapped_tensors(folder: Path, field: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in shard_files(folder):
        for name, value in load_file(file).items():
            if tensors.setdefault(unwrapped(name), value) is not value:
                raise invalid(field, f"{unwrapped(name)!r} is given twice")
    return tensors


def _check_pieces(names: TensorNames, shapes: dict[str, list[int]], field: str) -> None:
    """Checks the names and shapes of the experts' tensors, which transformers will fuse.

    transformers stacks whichever experts it finds, so it would not notice a missing or renumbered expert.
    """
    found = {names.find(name) or name: shape for name, shape in shapes.items() if ".experts." in name}
    pieces = {name: piece for name, piece in names.pieces.items() if ".experts." in name}
    if not pieces.keys() & found.keys():
        return  # the folder has them fused already
    for name, piece in pieces.items():
        if name not in found:
            raise invalid(field, f"{name!r} is missing")
        check_name_and_shape(field, name, found[name], piece.shape, ())
    if unknown := sorted(name for name in found if not (names.find(name) or names.is_skipped(name))):
        raise invalid(field, f"the model has no tensor {some_names(unknown)}")
