"""fla's kernels at the recipes' sizes."""

from importlib.util import find_spec

import pytest
import torch

from scripts.gpu.autotuning import first_candidate_only
from tests.support.gpu_sizes import checked_error, sizes_of

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU"),
    pytest.mark.skipif(not find_spec("fla"), reason="fla is not installed"),
]


@pytest.mark.parametrize(("operator", "recipe"), [("kda", "k3"), ("kda", "k3-1m"), ("residuals", "k3")])
def test_the_fla_form_matches_the_pytorch_form(operator, recipe, record_property):
    with first_candidate_only():
        record_property("error", checked_error(operator, "fla", sizes_of(recipe)))
