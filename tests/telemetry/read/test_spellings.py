"""A read takes any spelling of a hook that a capture takes."""

import pytest

from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.v1.telemetry_pb2 import Series
from tests.telemetry.messages import assert_same_bits, batch, record, values

SITES = [
    *(("resid_post", layer) for layer in (0, 4)),
    *((hook, 4) for hook in ("resid_post:norm", "model.layers.*.mlp", "mlp_post", "post")),
    ("embed", None),
]
STORED = {site: values(3, 2, seed=seed) for seed, site in enumerate(SITES)}


@pytest.fixture
def name(write, name):
    batches = [batch(name, array, hook=hook, layer=layer) for (hook, layer), array in STORED.items()]
    series = [Series(hook=hook, layers=[] if layer is None else [layer], end=3) for hook, layer in SITES]
    write(*batches, records=[record(name, 3, series=series)])
    return name


def test_each_spelling_finds_its_series(store, name):
    for hook, layer, site in [
        ("blocks.4.hook_resid_post", None, ("resid_post", 4)),
        ("blocks.0.hook_resid_post", 0, ("resid_post", 0)),
        ("hook_resid_post", 4, ("resid_post", 4)),
        ("blocks.4.hook_resid_post:norm", None, ("resid_post:norm", 4)),
        ("model.layers.4.mlp", None, ("model.layers.*.mlp", 4)),
        ("hook_embed", None, ("embed", None)),
        ("blocks.4.mlp.hook_post", None, ("mlp_post", 4)),
        ("post", 4, ("post", 4)),  # an exact name goes first
    ]:
        assert_same_bits(store.read(name, hook, layer), STORED[site])


def test_a_layer_that_was_not_captured_is_named(store, name):
    with pytest.raises(NotFoundError, match=r"'resid_post' layer 1 .* was not captured"):
        store.read(name, "blocks.1.hook_resid_post", wait=3600)


@pytest.mark.parametrize(("named", "layer"), [(4, 0), (0, 4)])
def test_two_different_layers_are_refused(store, name, named, layer):
    with pytest.raises(InvalidRequestError, match=f"is {layer}, but .* names layer {named}") as refusal:
        store.read(name, f"blocks.{named}.hook_resid_post", layer)
    assert refusal.value.field == "layer"
