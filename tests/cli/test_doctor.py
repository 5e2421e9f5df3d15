import json
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from k3train.cli.main import app
from k3train.kernels.reference import convolution
from k3train.kernels.registry import OPERATORS
from tests.support.commands import k3

SHORT = ["train.device=cpu", "data.seq_len=16"]


def test_it_describes_a_machine_without_a_gpu():
    lines = k3("doctor", *SHORT, env={"TRITON_INTERPRET": "0"}).stdout.splitlines()
    assert lines[1].split() == ["torch", torch.__version__]
    assert [line.split()[:2] for line in lines if line.endswith("chosen")] == [[name, "torch"] for name in OPERATORS]


@pytest.mark.parametrize("right", [True, False])
def test_a_wrong_kernel_is_an_error(monkeypatch, right):
    def short_convolution(x, weight, documents):
        """The wrong one reads across the edges of documents."""
        documents = documents if right else SimpleNamespace(packed=False)
        return convolution.short_convolution(x, weight, documents)

    monkeypatch.setitem(sys.modules, "k3train.kernels.triton.convolution", SimpleNamespace(**locals()))
    monkeypatch.setattr("k3train.kernels.registry.OPERATORS", {"convolution": OPERATORS["convolution"]})
    monkeypatch.setattr("k3train.orchestrator.kernel_candidates.why_unavailable", lambda backend, on_cpu: None)
    done = CliRunner().invoke(app, ["doctor", "tiny", *SHORT, "--json"])
    report = json.JSONDecoder().raw_decode(done.stdout)[0]
    reference, candidate = report["kernels"]
    assert done.exit_code == (not right) and report["machine"]["torch"] == torch.__version__
    assert reference["chosen"] and not candidate["chosen"] and candidate["failed"] != right
    assert candidate["why_not"].startswith("a CPU uses torch" if right else "the output differs from PyTorch's")
