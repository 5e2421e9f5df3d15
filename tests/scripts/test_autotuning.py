"""Triton's real autotuner, on a kernel that only notes how it is called."""

from types import SimpleNamespace

import pytest

triton = pytest.importorskip("triton")

from scripts.gpu.autotuning import candidates_compiled_in_parallel, first_candidate_only  # noqa: E402


def tuned_calls():
    """Each call of a kernel whose middle candidate is the fastest, as its block and whether it only compiled."""
    calls = []

    def run(x, *, BLOCK, warmup, **options):
        calls.append((BLOCK, "compiled" if warmup else "launched"))

    def time(launch, **options):
        launch()
        return [abs(calls[-1][0] - 32)] * 3

    kernel = SimpleNamespace(run=run, fn=run, arg_names=["x", "BLOCK"])
    candidates = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
    triton.autotune(candidates, key=[], do_bench=time)(kernel).run(0, grid=(1,), warmup=False)
    return calls


def test_all_candidates_are_compiled_before_any_is_timed_and_the_choice_is_the_same():
    plain = tuned_calls()
    with candidates_compiled_in_parallel():
        assert tuned_calls() == [(16, "compiled"), (32, "compiled"), (64, "compiled"), *plain]
    assert plain[-1] == (32, "launched")


def test_only_the_first_candidate_is_tried():
    with first_candidate_only():
        assert set(tuned_calls()) == {(16, "launched")}
