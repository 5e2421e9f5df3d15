"""fla's kernels at the recipes' sizes."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tests.gpu.sizes import checked_error, sizes_of

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU"),
    pytest.mark.skipif(not find_spec("fla"), reason="fla is not installed"),
]


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
@pytest.mark.parametrize("recipe", ["k3", "k3-1m", "k3-1gpu"])
def test_kda(recipe, packed, device, record_property):
    """A check tries both kinds of row. Starting it from each has two workers share the compiling."""
    record_property("error", checked_error("kda", "fla", replace(sizes_of(recipe), packed=packed), device))


def test_residuals(device, record_property):
    record_property("error", checked_error("residuals", "fla", sizes_of("k3"), device))
