import os

import pytest

from k3train import load_config
from k3train.launch.common import threads


@pytest.mark.parametrize(
    ("recipe", "ranks", "most", "given", "wanted"),
    [
        ("tiny", 1, None, {}, ("1", "PASSIVE")),
        ("small", 1, None, {}, ("32", "PASSIVE")),
        ("small", 8, None, {}, ("4", "PASSIVE")),
        ("small", 8, 2, {}, ("2", "PASSIVE")),
        ("small", 64, 0, {}, ("1", "PASSIVE")),
        ("tiny", 1, None, {"OMP_NUM_THREADS": "6", "OMP_WAIT_POLICY": "ACTIVE"}, ("6", "ACTIVE")),
    ],
)
def test_threads_never_spin_and_a_small_model_has_one(recipe, ranks, most, given, wanted, monkeypatch):
    model = load_config(recipe).model
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 32)
    threads.set_default_threads(model, ranks, most)
    assert (os.environ["OMP_NUM_THREADS"], os.environ["OMP_WAIT_POLICY"]) == wanted
