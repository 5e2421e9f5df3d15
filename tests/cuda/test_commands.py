"""The commands as a user runs them, with the real launcher and its preflight."""

import pytest

from k3train import Run, load_config
from k3train.rundir import RunDir
from k3train.rundir.kernels import read_kernels
from tests.simulated_cuda.context import HANG_SIGNAL
from tests.support.commands import QUICK, events, exact, k3, k3_json, started, training, wait_for_step
from tests.support.cuda_runs import SETTINGS, assert_same_figures
from tests.support.faults import ENDLESS, ranks_of
from tests.support.services import wait_for
from tests.support.training import differing, quick, run_loop, saved_tensors

TWO_GPUS = ["train.device=cuda", "parallel.dp=2", "parallel.ep=2", "train.eval_sequences=0"]


def test_the_triton_kernels_train_on_a_real_corpus_save_and_resume(tmp_path):
    settings = [*QUICK, *SETTINGS, "data.seq_len=16", "train.global_batch=1", "train.eval_sequences=1"]
    settings += ["data.sources=[builtin:python-stdlib]", "mlflow.enabled=false"]
    run = tmp_path / "cuda"
    k3("train", "tiny", *settings, f"run.dir={run}", "train.device=cuda", "kernels.backend=triton", "train.steps=2")
    k3("resume", run, "train.steps=3")

    assert set(read_kernels(RunDir(run))["choice"].values()) == {"triton"}
    assert [event["tried"] for event in events(run, "kernels")] == [True, False]
    assert [event["step"] for event in events(run, "resume")] == [2]
    assert run_loop(load_config("tiny", [*settings, f"run.dir={tmp_path}/cpu"])) == 0
    assert_same_figures(run, tmp_path / "cpu")


def test_a_killed_rank_restarts_from_the_nodes_copy_and_changes_nothing(text_data, tmp_path):
    run = tmp_path / "killed"
    settings = [*SETTINGS, *TWO_GPUS, "train.steps=5"]
    local = [f"checkpoint.local_dir={tmp_path}/local", "checkpoint.local_every_steps=1"]
    with started(*training(run, text_data, *settings, *local)) as launcher:
        wait_for_step(run, 3)
        ranks_of(launcher.pid)[1].kill()
        assert launcher.wait(300) == 0, launcher.stdout.read()
    assert [event["tier"] for event in events(run, "resume")] == ["local"]
    assert not [log for log in run.glob("logs/**/*.log") if "starts CUDA" in log.read_text()]

    assert run_loop(quick(tmp_path / "unbroken", text_data, *settings)) == 0
    assert exact(Run(run).metrics()) == exact(Run(tmp_path / "unbroken").metrics())
    assert differing(saved_tensors(run), saved_tensors(tmp_path / "unbroken")) == []
    assert run_loop(quick(tmp_path / "cpu", text_data, *settings, "train.device=cpu")) == 0
    assert_same_figures(run, tmp_path / "cpu")


def test_a_stuck_gpu_is_named_though_its_host_has_run_ahead(text_data, tmp_path):
    """In bfloat16, where the experts' products do not make the host wait before it has queued a collective."""
    run = tmp_path / "run"
    settings = [*TWO_GPUS, *ENDLESS, "train.dtype=bfloat16", "kernels.backend=torch", "resilience.preflight=false"]
    with started(*training(run, text_data, *settings, "resilience.hang_timeout_seconds=12")) as launcher:
        wait_for(lambda: events(run, "ready"), "the ranks")
        second_rank = ranks_of(launcher.pid)[1]
        wait_for_step(run, 1)
        second_rank.send_signal(HANG_SIGNAL)
        wait_for(lambda: events(run, "fault"), "the hang to be noticed")
        stacks = k3_json("stacks", run, "--attempt", 1)
    assert [suspect["rank"] for suspect in stacks["suspects"]] == [1]
    (fault,) = events(run, "fault")
    assert (fault["class"], fault["rank"]) == ("hang", 1)
    assert "stuck GPU" in k3("why", run).stdout


@pytest.fixture(scope="module")
def drafted(text_data, tmp_path_factory):
    """A run from the CPU, with a draft."""
    run = tmp_path_factory.mktemp("drafted") / "run"
    settings = ["train.micro_batch=2", "train.qat=false", "draft.pretrain_steps=2"]
    assert run_loop(quick(run, text_data, *SETTINGS, *settings, recipe="tiny-draft")) == 0
    return run


def test_k3_generate_on_a_later_gpu_drafts_and_samples_the_cpus_tokens(drafted):
    options = ["the quick", "--max-new-tokens", 8, "--temperature", 1, "--top-k", 20, "--top-p", 0.9]
    ours, expected = (k3_json("generate", drafted, *options, "--device", device) for device in ("cuda:1", "cpu"))
    assert ours["tokens"] == expected["tokens"] and ours["accepted_length"] == expected["accepted_length"]
    assert ours["log_probs"] == pytest.approx(expected["log_probs"], abs=1e-4)


def test_k3_eval_gives_the_cpus_loss(text_data, tmp_path):
    assert run_loop(quick(tmp_path, text_data, *SETTINGS)) == 0
    result = k3_json("eval", tmp_path, "--sequences", 2, "train.device=cuda", "parallel.tp=2")
    assert result["loss"] == pytest.approx(Run(tmp_path).metrics()[-1]["val_loss"], rel=1e-5)
