from functools import partial

import pytest
import torch

from tests.worker.harness import Bench

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def make_bench(tiny_llama, device):
    return partial(Bench, tiny_llama, device)
