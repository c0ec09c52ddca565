"""The tap's recording and gathering with no service behind them, so that they also run on a GPU."""

import pytest
import torch
from google.protobuf.timestamp_pb2 import Timestamp
from transformers import AutoModelForCausalLM, DynamicCache

from rolltap._wire import hooks
from rolltap._wire.gather import Gatherer, Stream, Take
from rolltap.tap._host_copy import TorchHostCopy
from rolltap.tap._points import argument_names
from rolltap.tap._recording import Recording
from rolltap.tap._sites import Sites
from rolltap.v1.generation_pb2 import Capture
from tests.support.activations import MODELS, assert_same, every_hook, hooked_model, solo_activations
from tests.worker.harness import Sink, prompt


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_a_padded_batch_whose_tensors_are_overwritten_after_each_pass(tmp_path, device, model_type, attention):
    folder = hooked_model(tmp_path, model_type)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention).to(device)
    points, sink, cache, outputs = Sites(model, paths=False), Sink(), DynamicCache(), []
    sites = hooks.sites(Capture(hooks=every_hook(folder)), points.available)
    gatherer = Gatherer(sink, 1 << 20)
    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))

    cache_name = "cache" if "cache" in argument_names(model) else "past_key_values"  # transformers renamed it
    pads = [0, 4]
    rows = [prompt(12 - pad) for pad in pads]
    streams = [Stream("m", f"r{pad}", Timestamp(), sites) for pad in pads]
    ids = torch.tensor([[0] * pad + row for pad, row in zip(pads, rows, strict=True)], device=device)
    mask = (ids != 0).long()
    for past, end in [(0, 7), (7, 10), (10, 11), (11, 12)]:
        takes = [
            Take(stream, row, range(max(pad - past, 0), end - past), max(past - pad, 0), range(pad, end), past)
            for row, (stream, pad) in enumerate(zip(streams, pads, strict=True))
        ]
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past:end]
        recording = Recording(points, takes)
        recording.run(
            model,
            input_ids=ids[:, past:end],
            attention_mask=mask[:, :end],
            position_ids=positions,
            **{cache_name: cache},
        )
        gatherer.add(TorchHostCopy(recording))
        while outputs:
            if isinstance(output := outputs.pop(), torch.Tensor):
                output.fill_(7)
        gatherer.send_due()
    assert not sink.sent

    for stream, row in zip(streams, rows, strict=True):
        gatherer.send(stream)
        actual, solo = sink.read(0, stream.request_id), solo_activations(folder, row)
        assert actual.keys() == solo.keys()
        for site, values in solo.items():
            assert_same(actual[site], values, site)
    assert gatherer.oldest is None
