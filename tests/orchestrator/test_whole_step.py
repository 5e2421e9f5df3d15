"""A step gives the same loss and gradients however its operators are computed."""

import contextlib
import os

import pytest
import torch

from k3train.kernels.registry import OPERATORS, ops
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from tests.support.numerics import error
from tests.support.ranks import on_ranks
from tests.support.training import quick


def _step(config):
    os.environ["TORCHDYNAMO_DISABLE"] = "0"
    # The graphs are traced and differentiated as ever. Turning them into C++ would take a minute.
    torch.compiler.set_stance(force_backend="aot_eager")
    mesh = Mesh(config.parallel, torch.device("cpu"))
    KernelSelection(config, mesh, RankReporter(RunDir(config.run.dir), 1)).settle(None)
    train_module = LMTrainModule(config, mesh)
    train_module.start()
    assert train_module.loader.batch(1).starts[:, 1:].any(), "no documents are packed"
    with torch.profiler.profile() if config.kernels.compile else contextlib.nullcontext() as profile:
        loss = train_module.forward_backward()["loss"]
    return {
        "loss": loss,
        "validation loss": train_module.validate(),
        "gradients": {name: gradient.numpy() for name, gradient in train_module.model.gradients().items()},
        "modules": {getattr(ops, name).__module__ for _, names in OPERATORS.values() for name in names},
        "compiled": profile and sum(event.name == "CompiledFunction" for event in profile.events()),
    }


def assert_same(ours, theirs):
    for name in ("loss", "validation loss"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-5)
    assert ours["gradients"].keys() == theirs["gradients"].keys()
    errors = {
        name: error(*map(torch.from_numpy, (d, theirs["gradients"][name]))) for name, d in ours["gradients"].items()
    }
    assert {name: value for name, value in errors.items() if not value < 1e-4} == {}


@pytest.fixture
def step(tmp_path, text_data):
    """A KDA layer with a dense MLP, and an MLA layer with experts."""

    def run(*overrides):
        config = quick(
            tmp_path, text_data, "data.seq_len=80", "train.global_batch=1", "train.eval_sequences=1", *overrides
        )
        return on_ranks(1, _step, config)[0]

    return run


@pytest.mark.slow
def test_on_the_triton_back_end(step):
    pytest.importorskip("triton")
    if os.environ["TRITON_INTERPRET"] != "1":
        pytest.skip("these ranks are on a CPU")
    ours = step("kernels.backend=triton")
    assert all(module.startswith("k3train.kernels.triton.") for module in ours["modules"])
    assert_same(ours, step())


@pytest.mark.slow
def test_compiled(step):
    ours = step("kernels.compile=true")
    plain = step()
    # Five norms, three mixes, the gated norm and three activations.
    assert ours["compiled"] == 12
    assert_same(ours, plain)
