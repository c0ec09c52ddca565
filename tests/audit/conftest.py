import shutil

import pytest

from rolltap.client import TelemetryClient
from tests.audit.planting import load, sample, sampler
from tests.support.models import tiny_model
from tests.support.templates import template_path


@pytest.fixture(scope="session")
def store(telemetry):
    with TelemetryClient(telemetry) as store:
        yield store


@pytest.fixture(scope="module")
def client(tiny_llama, telemetry):
    with sampler(tiny_llama, telemetry) as client:
        yield client


@pytest.fixture(scope="module")
def rollout(client):
    return sample(client, temperature=0.7)


@pytest.fixture
def model(tiny_llama):
    return load(tiny_llama)


@pytest.fixture(scope="module")
def tiny_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    tiny_model(folder, "qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, mlp_only_layers=[0])
    shutil.copy(template_path("qwen3"), folder / "chat_template.jinja")
    return str(folder)
