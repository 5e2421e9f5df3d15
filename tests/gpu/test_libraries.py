"""Other libraries' kernels at the recipes' sizes. A library that is not installed is skipped."""

from contextlib import nullcontext

import pytest
import torch

from k3train.config.backends import LIBRARIES, why_unavailable
from k3train.kernels.libraries.limits import why_unsuited
from k3train.kernels.registry import load_backend
from k3train.kernels.selection_inputs import make_case
from scripts.gpu.autotuning import first_candidate_only
from tests.support.gpu_sizes import checked_error, sizes_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")
ADAPTERS = [(operator, backend) for backend, library in LIBRARIES.items() for operator in library.operators]


def skip_unless_usable(operator, backend, sizes, deterministic):
    if reason := why_unavailable(backend, on_cpu=False) or why_unsuited(operator, backend, sizes, deterministic):
        pytest.skip(reason)


@pytest.mark.parametrize("recipe", ["k3", "k3-1m"])
@pytest.mark.parametrize(("operator", "backend"), ADAPTERS)
def test_it_matches_the_pytorch_form(operator, backend, recipe, record_property):
    skip_unless_usable(operator, backend, sizes_of(recipe), deterministic=False)
    with first_candidate_only() if backend == "fla" else nullcontext():
        record_property("error", checked_error(operator, backend, sizes_of(recipe)))


@pytest.mark.parametrize(("operator", "backend"), [adapter for adapter in ADAPTERS if adapter[1] != "fla"])
def test_one_that_a_deterministic_run_may_use_repeats_bit_for_bit(operator, backend, device, monkeypatch):
    sizes = sizes_of("k3").within(4096)
    skip_unless_usable(operator, backend, sizes, deterministic=True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    case = make_case(operator, sizes, device)
    first = case.run(load_backend(operator, backend))
    for _ in range(3):
        again = case.run(load_backend(operator, backend))
        assert [name for name in first if not torch.equal(first[name], again[name])] == []
