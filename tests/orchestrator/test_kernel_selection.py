"""The choice of kernels, on real ranks."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import k3train
from k3train.checkpoint.store.tiers import committed
from k3train.errors import InputError
from k3train.kernels.autoselect import Trial
from k3train.kernels.registry import OPERATORS, ops
from k3train.kernels.trial_errors import TrialError
from k3train.launch.validate import check_run
from k3train.orchestrator import kernel_candidates, kernel_selection
from k3train.orchestrator.evaluation import evaluate
from k3train.orchestrator.kernel_candidates import rank_sizes, try_candidates
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.kernels import provisional_operators, read_kernels
from k3train.rundir.reporter import RankReporter
from tests.support.backends import Machine, attempt
from tests.support.commands import events, exact, words_of
from tests.support.ranks import new_module, on_ranks
from tests.support.training import differing, quick, run_loop, saved_tensors

CPU = torch.device("cpu")
# Its kernels round differently, so that a change of form shows in the loss.
FAST = Machine(
    seconds={"fla kda": 1, "triton kda": 1.5, "triton convolution": 1},
    flaws={"fla kda": "rounding", "triton convolution": "rounding"},
)
FAST_CHOICE = {"kda": "fla", "convolution": "triton"}
SLOW = replace(FAST, seconds={"triton loss": 1})


@pytest.fixture
def config(tmp_path, text_data):
    return lambda *overrides, run="run": quick(tmp_path / run, text_data, "train.steps=2", *overrides)


def failures(config):
    return {f"{e['backend']} {e['operator']}": e["reason"] for e in events(config.run.dir, "kernel_failed")}


def test_the_fastest_form_that_passes_on_every_rank_is_chosen(config):
    flaws = {
        "fla kda": "gradient",
        "fla residuals": "shape",
        "triton attention": "raises",
        "triton convolution on 1": "output",
        "triton situ_glu": "nan",
        "triton router": "other ids",
    }
    fast = {key.partition(" on ")[0]: 0.5 for key in flaws}
    times = {"triton kda": 1, "triton gated_norm": 1, "triton gated_norm on 1": 2.5, "triton loss": 1.9}
    two = config("parallel.dp=2")
    result = attempt(two, Machine(fast | times, flaws))
    assert result.status == 0 and result.own == {"kda": "triton", "loss": "triton"}
    failed = failures(two)
    assert failed.keys() == fast.keys()
    assert failed["fla kda"].startswith("the gradient of q differs from PyTorch's by 0.1 ")
    assert failed["triton attention"] == "it raised RuntimeError: out of shared memory"
    assert failed["triton situ_glu"] == "the output is not finite"
    assert failed["triton convolution"].startswith("on rank 1 on ") and "the choice differs" in failed["triton router"]
    assert all(words_of(event).startswith("warning: ") for event in events(two.run.dir, "kernel_failed"))
    assert words_of(*events(two.run.dir, "kernels")).startswith("kernels: triton for kda, loss; torch for residuals")
    assert result.expected["the triton backend of loss"] == two.resilience.start_timeout_seconds
    timed = {(t["backend"], t["operator"]): t["seconds"] for t in read_kernels(RunDir(two.run.dir))["trials"]}
    assert timed["triton", "gated_norm"] == 2.5 and timed["fla", "kda"] is None


def test_the_best_launch_settings_of_each_kernel_are_joined_and_kept(config):
    seconds = {
        "triton attention": 1,
        "triton+forward.128_keys attention": 0.9,
        "triton+forward.64_queries attention": 0.7,
        "triton+forward.64_queries attention on 1": 0.95,
        "triton+queries.2_stages attention": 0.995,
        "triton+keys.2_stages attention": 0.5,
        "triton+keys.4_stages attention": 0.8,
        "flash3 attention": 0.75,
    }
    machine = Machine(seconds, {"triton+keys.2_stages attention": "gradient"}, libraries=("flash3",))
    tuned = config("parallel.dp=2", "train.dtype=bfloat16", "train.steps=3")
    choice = {"attention": "triton+forward.128_keys+keys.4_stages"}
    assert attempt(tuned, machine, stop_after=1).own == choice
    assert list(failures(tuned)) == ["triton+keys.2_stages attention"]
    # Now the defaults are the fastest.
    slower = Machine({"triton attention": 1})
    result = attempt(tuned, slower, stop_after=2)
    assert (result.own, result.tried) == (choice, False)
    (RunDir(tuned.run.dir).path / "kernels.json").unlink()
    result = attempt(tuned, slower)
    assert (result.own, result.tried) == (choice, True)


@pytest.mark.parametrize(
    ("settings", "tried"),
    [
        ([], {"cudnn attention", "flash3 attention", "flash4 attention", "cudnn kda", "flash_kda kda", "tuned"}),
        (["train.deterministic=true"], {"flash3 attention", "flash4 attention", "flash_kda kda"}),
        (["parallel.cp=2", "parallel.context_attention=latent"], {"flash3 attention", "flash4 attention", "tuned"}),
        (["model.kda_head_dim=64"], {"cudnn attention", "flash3 attention", "flash4 attention", "cudnn kda", "tuned"}),
        (["train.dtype=float32"], set()),
        (["kernels.backend=triton"], set()),
    ],
)
def test_a_library_is_tried_only_on_a_run_that_it_can_serve(settings, tried, monkeypatch):
    monkeypatch.setattr(kernel_candidates, "why_unavailable", lambda backend, on_cpu: None)
    monkeypatch.setattr(kernel_candidates, "limit_to_device", lambda sizes, device: sizes)
    monkeypatch.setattr(
        kernel_candidates, "try_backends", lambda name, backends, *_: [Trial(name, b) for b in backends]
    )
    config = k3train.load_config("k3-1gpu", ["data.sources=[builtin:python-stdlib]", *settings])
    trials = [trial for name in ("attention", "kda") for trial in try_candidates(config, name, CPU, lambda _: None)]
    others = [trial for trial in trials if not trial.problem and trial.backend not in ("torch", "triton", "fla")]
    assert {"tuned" if "+" in trial.backend else f"{trial.backend} {trial.operator}" for trial in others} == tried


def _error_of_trials(config, machine):
    machine.install()
    with pytest.raises(TrialError) as caught:
        KernelSelection(config, Mesh(config.parallel, CPU), RankReporter(RunDir(config.run.dir), 1))
    return str(caught.value)


def test_a_back_end_that_one_rank_lacks_fails_the_attempt_and_no_form(config):
    two = config("parallel.dp=2")
    RunDir(two.run.dir).create()
    for said in on_ranks(2, _error_of_trials, two, replace(FAST, missing=("fla on 1",))):
        assert "fla cannot be used on" in said and "rank 1: it is not installed" in said
    assert not failures(two) and read_kernels(RunDir(two.run.dir)) is None


class WithoutLibcuda(Machine):
    def install(self):
        super().install()

        def launch(*arguments):
            raise AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up")

        sys.modules["k3train.kernels.triton.convolution"].short_convolution = launch


def test_an_error_of_the_environment_fails_the_attempt_and_the_next_gets_the_fast_forms(config):
    RunDir(config().run.dir).create()
    (said,) = on_ranks(1, _error_of_trials, config(), WithoutLibcuda())
    assert "triton backend of convolution could not be tried: it raised AssertionError: libcuda.so cannot found" in said
    assert attempt(config(), FAST).own == FAST_CHOICE and not failures(config())


def _forget_provisional(state):
    def without(self):
        return {"kernels": {key: value for key, value in state(self)["kernels"].items() if key != "provisional"}}

    return without


class LastRelease(Machine):
    """Its checkpoints and its record do not say which choices are provisional."""

    def install(self):
        super().install()
        KernelSelection.state = _forget_provisional(KernelSelection.state)


STALE = {"seconds": None, "failed": True, "problem": "on rank 1 on b, it raised OSError: [Errno 116] Stale file handle"}


@pytest.mark.parametrize(
    ("changes", "own"),
    [
        ({"loss": STALE}, {"loss": "triton"}),
        ({"loss": {"seconds": 1}}, {"loss": "triton"}),
        (None, {"loss": "triton", "router": "triton"}),
        ({}, {}),
    ],
    ids=["an error", "an error that later trials overwrote", "only the checkpoint is left", "fair trials"],
)
def test_what_the_last_release_pinned_without_a_verdict_is_chosen_afresh(config, changes, own):
    run = RunDir(config().run.dir)
    attempt(config(), LastRelease(), stop_after=1)
    record = read_kernels(run)
    assert "provisional" not in record and set(record["choice"].values()) == {"torch"}
    for trial in record["trials"]:
        if changes and trial["backend"] == "triton":
            trial.update(changes.get(trial["operator"], {}))
    (run.path / "kernels.json").write_text(json.dumps(record))
    if changes is None:
        (run.path / "kernels.json").unlink()
    result = attempt(config(), Machine(seconds={"triton loss": 1, "triton router": 1}))
    assert (result.own, result.tried) == (own, bool(own))
    assert provisional_operators(read_kernels(run)) == []


class WithTriton(Machine):
    def install(self):
        super().install()
        kernel_selection.versions = lambda: {"triton": "just installed"}


def test_a_run_that_began_without_triton_takes_it_up_once_it_is_there(config):
    three = config("train.steps=3")
    bare = Machine(missing=("triton", "fla"))
    attempt(three, bare, stop_after=1)
    assert not attempt(three, bare, stop_after=2).tried
    assert attempt(three, WithTriton(seconds={"triton loss": 1})).own == {"loss": "triton"}


@pytest.mark.parametrize(
    ("setting", "own"),
    [
        ("kernels.backend=triton", dict.fromkeys(OPERATORS, "triton")),
        ("kernels.backend=fla", FAST_CHOICE | {"residuals": "fla"}),
        ("kernels.backend=torch", {}),
        ("train.deterministic=true", FAST_CHOICE | {"kda": "triton"}),
    ],
)
def test_settings_overrule_speed(config, setting, own):
    result = attempt(config(setting), FAST)
    assert (result.status, result.own, result.tried) == (0, own, bool(own))


def test_a_named_back_end_that_fails_is_an_error_on_every_rank(config):
    named = config("kernels.backend=triton", "parallel.dp=2")
    status = attempt(named, Machine(flaws={"triton gated_norm on 1": "gradient"})).status
    assert "kernels.backend=triton, but its gated_norm failed the check: on rank 1" in status
    assert read_kernels(RunDir(named.run.dir)) is None


def test_a_resume_keeps_the_choice_bit_for_bit_even_without_its_run_directory(config, tmp_path):
    whole, stopped, moved, plain = (config(run=name) for name in ("whole", "stopped", "moved", "plain"))
    attempt(whole, FAST)
    attempt(stopped, FAST, stop_after=1)
    shutil.copytree(RunDir(stopped.run.dir).checkpoints, RunDir(moved.run.dir).checkpoints)
    for resumed, tried in ((stopped, False), (moved, True)):
        result = attempt(resumed, SLOW)
        assert (result.own, result.tried) == (FAST_CHOICE, tried)
        assert differing(saved_tensors(resumed.run.dir), saved_tensors(whole.run.dir)) == []
        assert read_kernels(RunDir(resumed.run.dir))["choice"]["kda"] == "fla"

    assert run_loop(plain) == 0
    assert exact(k3train.Run(plain.run.dir).metrics()) != exact(k3train.Run(whole.run.dir).metrics())
    assert read_kernels(RunDir(plain.run.dir)) is None and not events(plain.run.dir, "kernels")


@pytest.mark.parametrize(
    ("machine", "overrides", "own"),
    [
        (replace(SLOW, name="Other GPU"), [], {"loss": "triton"}),
        (SLOW, ["kernels.backend=fla"], {"kda": "fla", "residuals": "fla", "loss": "triton"}),
        (replace(SLOW, missing=("fla",)), [], {"convolution": "triton"}),
        (replace(SLOW, flaws={"triton convolution": "output"}), ["parallel.cp=2"], {"kda": "fla"}),
    ],
    ids=["device", "setting", "uninstalled", "sizes"],
)
def test_what_makes_a_resume_try_again(config, machine, overrides, own):
    attempt(config(), FAST, stop_after=1)
    result = attempt(config(*overrides), machine)
    assert (result.status, result.tried, result.own) == (0, True, own)


def test_a_version_1_record_keeps_its_choice(config):
    run = RunDir(config().run.dir)
    run.create()
    shutil.copy(Path(__file__).parents[1] / "frozen" / "v1" / "kernels.json", run.path)
    # The record has no choice for this operator, which is newer.
    machine = replace(SLOW, seconds=SLOW.seconds | {"triton fp8": 1})
    assert attempt(config(), machine).own == FAST_CHOICE | {"fp8": "triton"}


@pytest.mark.parametrize(("change", "said"), [({"version": 2}, "Upgrade it"), ({"choice": 1}, "Delete it")])
def test_a_record_that_cannot_be_read_is_refused_at_once(config, change, said):
    run = RunDir(config().run.dir)
    run.create()
    sample = json.loads((Path(__file__).parents[1] / "frozen" / "v1" / "kernels.json").read_text())
    (run.path / "kernels.json").write_text(json.dumps(sample | change))
    with pytest.raises(InputError, match=said):
        check_run(config())


def _evaluate(config, machine):
    machine.install()
    run = RunDir(config.run.dir)
    return evaluate(config, Mesh(config.parallel, CPU), RankReporter(run, 0), committed(run)[-1], 2)["loss"]


def test_an_evaluation_uses_the_forms_of_its_checkpoint(config):
    attempt(config(), FAST)
    record = read_kernels(RunDir(config().run.dir))
    assert on_ranks(1, _evaluate, config(), SLOW) == [k3train.Run(config().run.dir).metrics()[-1]["val_loss"]]
    assert read_kernels(RunDir(config().run.dir)) == record


def _disturbs_random_state(config):
    Machine(flaws={"triton kda": "random"}).install()
    before = torch.get_rng_state()
    KernelSelection(config, Mesh(config.parallel, CPU), RankReporter(RunDir(config.run.dir), 1))
    return not torch.equal(before, torch.get_rng_state())


def test_trials_leave_the_random_state_alone(config):
    RunDir(config().run.dir).create()
    assert on_ranks(1, _disturbs_random_state, config()) == [False]


def _shapes(config):
    """The first argument of each operator, in a step and in the trials."""
    seen = {"step": set(), "trial": set()}

    def note(where, name, function):
        def call(first, *rest):
            seen[where].add(
                (name, *((len(first), first[0].numel()) if isinstance(first, list | tuple) else first.shape))
            )
            return function(first, *rest)

        return call

    for module, names in OPERATORS.values():
        for name in names:
            setattr(sys.modules[f"k3train.kernels.reference.{module}"], name, note("trial", name, getattr(ops, name)))
            setattr(ops, name, note("step", name, getattr(ops, name)))
    for operator in OPERATORS:
        try_candidates(config, operator, CPU, lambda _: None)
    train_module = new_module(config)
    train_module.start()
    train_module.forward_backward()
    return seen


@pytest.mark.parametrize("layout", [["parallel.tp=2"], ["parallel.cp=2"]])
def test_trials_have_the_shapes_of_a_step(config, layout):
    sized = config("kernels.backend=torch", "data.seq_len=16", "model.first_k_dense_replace=0", *layout)
    seen = on_ranks(2, _shapes, sized)[0]
    many_shapes = {"rms_norm", "add_grouped_weight_gradient", "add_grouped_input_gradient"}  # One shape is tried.
    assert {shape[0] for shape in seen["step"] - seen["trial"]} <= many_shapes
    unused = {shape[0] for shape in seen["trial"]} - {shape[0] for shape in seen["step"]}
    # This step does not quantize, compress, attend by blocks or send tokens to other ranks' experts.
    optional = "round_to_mx unpack_mxfp4 to_fp8 from_fp8 block_attention block_attention_backward spread collect"
    assert unused <= {*optional.split(), *OPERATORS["situ_glu_fp8"].functions, *many_shapes}


def test_k3_is_tried_on_a_bounded_number_of_tokens():
    overrides = ["data.sources=[builtin:python-stdlib]", "data.seq_len=1048576", "parallel.cp=8", "parallel.tp=4"]
    sizes = rank_sizes(k3train.load_config("k3-pretrain", overrides)).within(8192)
    assert (sizes.rows, sizes.length, sizes.attended, sizes.tokens) == (1, 8192, 8192, 8192)
    assert (sizes.kda_heads, sizes.heads, sizes.sources, sizes.vocabulary) == (24, 3, 9, 40960)


@pytest.mark.parametrize(
    ("backend", "installed", "said"),
    [
        ("triton", "3.6.0", "triton needs a GPU, or TRITON_INTERPRET=1"),
        ("triton", None, "triton is not installed"),
        ("flash4", "4.0.0b43", "flash4 needs a GPU"),
        ("fla", None, r"fla-core is not installed \(pip install fla-core\)"),
        ("cudnn", "1.9.0", r"nvidia-cudnn-frontend 1\.9\.0 is older than 1\.35"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused_at_once(config, monkeypatch, backend, installed, said):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr("k3train.config.backends.find_spec", lambda name: installed)
    monkeypatch.setattr("k3train.config.backends.installed_version", lambda name: installed)
    with pytest.raises(InputError, match=said):
        check_run(config(f"kernels.backend={backend}"))


def test_a_rank_that_finds_no_gpu_refuses_triton(config):
    pytest.importorskip("triton")
    status = run_loop(config("kernels.backend=triton", "train.device=auto"), environment={"TRITON_INTERPRET": "0"})
    assert "triton needs a GPU" in status
