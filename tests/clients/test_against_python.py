"""The Go and TypeScript clients on live services, byte for byte against the Python client."""

import hashlib
import uuid

import numpy as np
import pytest
import trustme
from google.protobuf.timestamp_pb2 import Timestamp
from ml_dtypes import bfloat16

from rolltap._wire.credentials import Credentials, open_channel
from rolltap._wire.tensors import to_tensor
from rolltap.client import Capture
from rolltap.v1 import telemetry_pb2 as pb
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.clients.toolchains import attempt, output

pytestmark = pytest.mark.clients

ROWS = 256
FLOATS = ("float16", "bfloat16", "float32", "float64")


def example(language, services):
    return [*language.example, "--router", services.router, "--telemetry", services.telemetry]


def forget_prefixes(services):
    """A cached prefix changes the shapes of a forward pass, and so the last bits of its results."""
    services.client.flush_cache()


def summary(array):
    shape = " ".join(map(str, array.shape))
    return f"DATA_TYPE_{array.dtype.name.upper()} [{shape}] sha256 {hashlib.sha256(array.tobytes()).hexdigest()}"


def test_the_example(language, services):
    client, store = services.client, services.store
    options = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "top_logprobs": 4}
    forget_prefixes(services)
    capture = Capture(["resid_post"], layers=[0], dtype="bfloat16")
    [rollout] = client.generate(["The quick brown fox"], capture=capture, **options)
    session, history = client.create_session(extend_after_length=True, **options), []
    for question in ("Name a colour.", "And another?"):
        history.append({"role": "user", "content": question})
        history.append(session.chat(history).message)
    [sample] = session.samples()
    assert np.isneginf(sample.top_logprobs).any() and sample.loss_mask.sum() == 16
    written = np.array([[0.1, -np.inf], [-2, 3]], np.float16)
    expected = {
        **{f"rollout.{name}": getattr(rollout, name) for name in ("token_ids", "logprobs", "top_logprobs")},
        **{f"sample.{name}": getattr(sample, name) for name in ("token_ids", "loss_mask", "top_logprobs")},
        "captured": store.read(rollout.request_id, "resid_post", 0, wait=60),
        "written": written,
    }

    forget_prefixes(services)
    lines = output(*example(language, services), **services.environment).removesuffix("\n").split("\n")
    printed = dict(line.split(": ", 1) for line in lines)
    assert {name: printed[name] for name in expected} == {name: summary(array) for name, array in expected.items()}
    assert printed["tokens"] == f"[{' '.join(map(str, rollout.token_ids))}]"
    [listed] = store.requests(model="example")
    assert summary(store.read(listed.request_id, "scores", 0)) == summary(written)
    store.delete([listed.request_id])


def arrays_of_every_dtype():
    """Every 16-bit value, and random bits for the others. The float32 array takes several replies to read."""
    rng = np.random.default_rng(0)
    sizes = {"float32": 5 << 20, "float64": 1 << 16, "int32": 1 << 12, "int64": 1 << 12}
    arrays = {name: np.frombuffer(rng.bytes(size), name).copy() for name, size in sizes.items()}
    arrays |= {name: np.arange(1 << 16, dtype=np.uint16).view(name) for name in ("float16", "bfloat16")}
    for name in ("float32", "float64"):
        arrays[name][:4] = -np.inf, np.inf, -0.0, np.nan
    return {name: array.reshape(ROWS, -1) for name, array in arrays.items()}


def write(services, arrays):
    """Stores each array as the hook of its name, and returns the request id."""
    request = {"request_id": uuid.uuid4().hex, "request_time": Timestamp()}
    request["request_time"].GetCurrentTime()
    tensors = [pb.HookTensor(hook=name, tensor=to_tensor(array)) for name, array in arrays.items()]
    batch = pb.ActivationBatch(segments=[pb.Segment(**request, end=ROWS)], tensors=tensors)
    series = [pb.Series(hook=name, end=ROWS) for name in arrays]
    record = pb.RequestRecord(**request, token_ids=to_tensor(np.zeros(ROWS + 1, np.int32)), series=series)
    credentials = Credentials.of(**services.access)
    with open_channel(services.telemetry, credentials.tls) as channel:
        message = pb.WriteRequest(batches=[batch], records=[record])
        TelemetryServiceStub(channel).Write(message, metadata=credentials.metadata)
    return request["request_id"]


def one_nan(array):
    """A NaN stays a NaN through a conversion, but its other bits may change."""
    return np.where(np.isnan(array), array.dtype.type(np.nan), array) if array.dtype.name in FLOATS else array


@np.errstate(over="ignore", invalid="ignore")
def test_values_in_both_directions(language, services):
    """The probe generates, and converts what Python wrote. It decodes every tensor, and writes it back from values."""
    arrays = arrays_of_every_dtype()
    conversions = [(source, target) for source in FLOATS for target in FLOATS]
    conversions.remove(("float64", "bfloat16"))  # ml_dtypes rounds this one twice
    conversions += [("int32", "int32"), ("int32", "int64"), ("int64", "int64")]
    source_id, target_id = write(services, arrays), uuid.uuid4().hex
    forget_prefixes(services)
    arguments = [services.router, services.telemetry, source_id, target_id, *map(":".join, conversions)]
    output(*language.probe, *arguments, **services.environment)

    for source, target in conversions:
        got = services.store.read(target_id, f"{source}_as_{target}", start=0, end=ROWS)
        expected = arrays[source].astype(bfloat16 if target == "bfloat16" else target)
        assert summary(one_nan(got)) == summary(one_nan(expected)), (source, target)

    forget_prefixes(services)
    bias = dict.fromkeys(range(5, 320), -np.inf)
    options = {"max_tokens": 6, "seed": 2**60 + 1, "ignore_eos": True, "logit_bias": bias, "top_logprobs": 8}
    [rollout] = services.client.generate([[7, 8, 9]], **options)
    assert np.isneginf(rollout.top_logprobs[:, 5:]).all()
    assert summary(services.store.read(target_id, "banned", start=0, end=6)) == summary(rollout.top_logprobs)


@pytest.mark.parametrize(
    ("token", "complaint"), [("", "unauthenticated"), ("wrong", "unauthenticated"), ("sec\nret", "printable ascii")]
)
def test_a_bad_token_is_refused(language, services, token, complaint):
    result = attempt(*example(language, services), **services.environment | {"ROLLTAP_TOKEN": token})
    assert result.returncode != 0
    assert complaint in result.stderr.lower()
    assert not token or token not in result.stderr


@pytest.mark.parametrize("services", ["mutual_tls"], indirect=True)
@pytest.mark.parametrize("setting", ["CA", "SERVER_NAME"])
def test_the_server_is_verified(language, services, tmp_path, setting):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    wrong = {"CA": tmp_path / "other.pem", "SERVER_NAME": "other.test"}[setting]
    result = attempt(*example(language, services), **services.environment | {f"ROLLTAP_TLS_{setting}": wrong})
    assert result.returncode != 0
    assert "certificate" in result.stderr
