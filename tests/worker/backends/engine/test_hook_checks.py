"""The trial keeps exactly the hooks that hold what their names say."""

import ml_dtypes
import numpy as np
import pytest

from rolltap._wire.hooks import Site
from rolltap.worker.backends.engine.hook_checks import trusted_sites
from tests.support.activations import hooked_model, solo_activations
from tests.worker.backends.test_capture import HOOKS
from tests.worker.harness import prompt

RESIDUAL = {"embed", "resid_pre", "resid_post", "final_ln"}


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def family(request, tmp_path_factory):
    return request.param, solo_activations(hooked_model(tmp_path_factory.mktemp("model"), request.param), prompt(15))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("wrong", "kept"),
    [
        ({}, set(HOOKS)),
        ({"attn_out": ("attn_out", 0.5)}, RESIDUAL),  # one rank's share, or a missed multiplier
        ({"embed": ("embed", 0.9)}, set(HOOKS) - {"embed"}),
        ({"final_ln": ("resid_post", 1)}, set(HOOKS) - {"final_ln"}),
        ({"resid_pre": ("ln1", 1)}, {"resid_post", "final_ln"}),
        ({"resid_post": ("mlp_out", 1)}, set()),  # without the residual that the layer returns beside it
        ({"resid_post": ("resid_mid", 1)}, set()),
    ],
)
def test_a_misread_hook_is_left_out(family, dtype, wrong, kept):
    name, solo = family
    rows = {}
    for hook, layer in (site for site in solo if site[0] in HOOKS):
        source, factor = wrong.get(hook, (hook, 1))
        rows[Site(hook, layer)] = (solo.get((source, layer), solo.get((source, 2))) * factor).astype(dtype)
    if name == "gpt2":  # its position embeddings lie between `embed` and the first layer
        kept = kept - {"embed"}
    assert set(trusted_sites(rows, 3)) == {site for site in rows if site.hook in kept}
