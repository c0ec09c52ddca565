"""Edits, captures and probes are the same in an eager pass, in a compiled pass, and in a replayed CUDA graph."""

import subprocess
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.engines.processes import environment, needs, program
from tests.worker.backends.engine.graphs import (
    TOKENS,
    WIDTH,
    Model,
    assert_ranks_edit_their_parts,
    assert_serves_every_pass,
)
from tests.worker.conftest import needs_gpu


def test_an_eager_pass(device, dtype):
    model = Model(device, getattr(torch, dtype))
    assert_serves_every_pass(model, model)


def test_an_eager_pass_that_wants_nothing_never_calls_the_op():
    model = Model("cpu", torch.float32)
    with torch.profiler.profile() as profile:
        model(torch.zeros(TOKENS, WIDTH))
    names = {event.name for event in profile.events()}
    assert "aten::addmm" in names
    assert "rolltap::note_rows" not in names


def test_ranks_edit_their_parts_of_a_sum(device):
    assert_ranks_edit_their_parts(device)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_pass(device):
    model, compiler = Model(device, torch.float32), CompileCounterWithBackend("inductor")
    assert_serves_every_pass(model, torch.compile(model, fullgraph=True, backend=compiler))
    assert compiler.frame_count == 1


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
@torch.inference_mode()
def test_one_cuda_graph_serves_every_pass(dtype, compiled):
    model = Model("cuda", getattr(torch, dtype))
    run = torch.compile(model, fullgraph=True) if compiled else model
    fixed = torch.zeros(TOKENS, WIDTH, device="cuda", dtype=getattr(torch, dtype))
    run(fixed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run(fixed)

    def replay(inputs):
        fixed.copy_(inputs)
        graph.replay()
        return output

    assert_serves_every_pass(model, replay)


_INTERPRETED = """
import torch
from rolltap.worker.backends.engine.inside import rows
from tests.worker.backends.engine import graphs
rows.visit_rows = rows.visit_in_kernel
model = graphs.Model("cpu", torch.float32)
model.rows.is_active = lambda site: True
graphs.assert_serves_every_pass(model, model)
graphs.assert_ranks_edit_their_parts("cpu")
"""


_COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from rolltap.worker.backends.engine.inside.row_kernel import _visit_rows as kernel
tables = ["edited_rows", "row_edits", "bounds", "sources", "marks"]
types = dict.fromkeys(["value", "residual", "buffer"], "*bf16") | dict.fromkeys(tables, "*i64")
signature = {name: types.get(name, "constexpr" if name.isupper() else "i32") for name in kernel.arg_names}
for pair in (False, True):
    source = triton.compiler.ASTSource(kernel, signature, {"PAIR": pair, "BLOCK": 4096, "PROGRAMS": 64})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8}).asm["cubin"]
"""


@pytest.mark.parametrize("engine", [pytest.param("sglang", marks=needs("sglang"))])  # its venv has Triton
@pytest.mark.parametrize("script", [_INTERPRETED, _COMPILED], ids=["gives those rows when interpreted", "compiles"])
def test_the_gpu_kernel(engine, script, tmp_path):
    variables = environment(engine, TRITON_INTERPRET=str(int(script is _INTERPRETED)), TRITON_CACHE_DIR=str(tmp_path))
    subprocess.run([program(engine, "python"), "-c", script], env=variables, cwd=Path(__file__).parents[4], check=True)
