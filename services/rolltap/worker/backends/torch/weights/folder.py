"""Stages new weights from a folder of safetensors files on the worker's host."""

import copy
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from rolltap._wire.errors import invalid
from rolltap.serving.model.checkpoints import FOLDER_FIELD, TokenizerCheck, reading
from rolltap.worker.backends.shared.weights import check_folder, shard_files, some_names
from rolltap.worker.backends.torch.model import loading
from rolltap.worker.backends.torch.weights.staging import StagedWeights


def stage_folder(model: Any, folder: str, tokenizer_check: TokenizerCheck | None = None) -> StagedWeights:
    field = FOLDER_FIELD
    with reading(folder):
        check_folder(folder, model.config, tokenizer_check)
        _check_converted(model, _read_shapes(model, Path(folder), field), field)
        # Only transformers knows how a checkpoint's tensors are renamed and fused. It gets the served model's config,
        # so that the folder's config cannot make it load a larger model.
        with loading():
            loaded, report = type(model).from_pretrained(
                folder,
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
    if unknown := sorted(report["unexpected_keys"]):
        raise invalid(field, f"the model has no tensor {some_names(unknown)}")
    values = {name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]}
    del loaded  # so that each tensor is freed once it is staged
    for name in list(values):
        staging.add(name, values.pop(name))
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


def _check_converted(model: Any, shapes: dict[str, list[int]], field: str) -> None:
    """Checks the names and shapes of the experts' tensors, which transformers will fuse.

    transformers stacks whichever experts it finds, so it would not notice a missing or renumbered expert.
    """
    own = {name: value.to("meta") for name, value in model.state_dict().items()}
    saved = revert_weight_conversion(model, dict(own))
    converted = {name: list(value.shape) for name, value in saved.items() if name not in own and ".experts." in name}
    if not converted.keys() & shapes.keys():
        return  # the folder has them fused already
    for name, shape in converted.items():
        if name not in shapes:
            raise invalid(field, f"{name!r} is missing")
        if shapes[name] != shape:
            raise invalid(field, f"{name!r} has the shape {shapes[name]}, and the model's has {shape}")
    layers = {name.partition(".experts.")[0] for name in converted}
    if unknown := sorted(name for name in shapes.keys() - saved.keys() if name.partition(".experts.")[0] in layers):
        raise invalid(field, f"the model has no tensor {some_names(unknown)}")
