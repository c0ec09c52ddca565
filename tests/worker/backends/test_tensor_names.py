"""Every backend takes the weights under the names that trainers hold them by."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from rolltap.client import InvalidRequestError
from tests.support import reference
from tests.worker.backends.test_updates import assert_serves
from tests.worker.calls import failure_of
from tests.worker.harness import from_folder, weight_parts

EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


def wrapped(tensors):
    return {
        f"module._orig_mod.{name}".replace(".mlp.", "._checkpoint_wrapped_module.mlp."): value
        for name, value in tensors.items()
    }


@pytest.mark.parametrize("form", ["wrapped state_dict", "a tensor for each expert", "wrapped folder"])
def test_the_names_of_trainers(moe_worker, moe, form, tmp_path):
    saved = load_file(Path(moe[1], "model.safetensors"))
    if form == "wrapped folder":
        save_file(wrapped(saved), tmp_path / "model.safetensors")
        parts = from_folder(tmp_path)
    elif form == "wrapped state_dict":
        parts = weight_parts(wrapped(reference.load(moe[1]).state_dict()))
    else:
        failure = failure_of(lambda: moe_worker.update(weight_parts({n: v for n, v in saved.items() if n != EXPERT})))
        assert isinstance(failure, InvalidRequestError) and f"'{EXPERT}' is missing" in str(failure)
        parts = weight_parts(dict(reversed(saved.items())))
    moe_worker.update(parts)
    assert_serves(moe_worker, moe[1], "new")
