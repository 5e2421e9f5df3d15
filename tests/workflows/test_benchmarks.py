"""k3 eval --tasks, as a user runs it."""

# ruff: noqa: F811

import json
import os
import shutil
import subprocess
import sys

import pytest

from k3train.errors import InputError
from k3train.rundir import RunDir
from k3train.rundir.scores import score_history
from k3train.workflows.benchmarks.command import Benchmarking, Request
from tests.support.chats import assistant, user
from tests.support.commands import k3, k3_json, refusal
from tests.support.corpora import prepare, write_jsonl
from tests.support.exports import export
from tests.support.harness_tasks import COLOURS, answers_in, offline, task_folder  # noqa: F401
from tests.support.services import ROOT
from tests.support.training import contents, quick, run_loop

# transformers needs an older tokenizers than k3train may have, so make test-peers installs it apart.
TRANSFORMERS = os.environ.get("PEER_TRANSFORMERS", ROOT / ".venv/transformers")
ALL = ["colours", "bare", "prose", "write", "ramble"]


def trained(folder, records, *settings):
    data = prepare(write_jsonl(folder / "records.jsonl", records * 40), folder / "data").folder
    schedule = "train.global_batch=4", "train.micro_batch=4", "optim.lr=1e-2", "checkpoint.every_steps=null"
    assert run_loop(quick(folder / "run", data, *schedule, *settings)) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run that has learnt the colours."""
    texts = [{"text": f"{thing} is {colour}."} for thing, colour in COLOURS.items()]
    return trained(tmp_path_factory.mktemp("base"), texts, "train.steps=40")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    chats = [{"messages": [user(f"{thing} is"), assistant(colour)]} for thing, colour in COLOURS.items()]
    return trained(tmp_path_factory.mktemp("tuned"), chats, "data.seq_len=128", "train.steps=80")


def flat(answers):
    return [leaf for each in answers for leaf in flat(each)] if isinstance(answers, list) else [answers]


def assert_same_answers(ours, theirs):
    assert ours.keys() == theirs.keys()
    for task in ours:
        expected = [pytest.approx(x, rel=1e-5, abs=1e-5) if isinstance(x, float) else x for x in flat(theirs[task])]
        assert flat(ours[task]) == expected, task


def scored(source, task_folder, samples, case, *more):
    """Runs k3 eval with the harness's arguments `case`. Returns the scores by name, and the documents' answers."""
    options = [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in case.items()]
    options = [option for option in options if not option.startswith("--tasks")]
    tasks = "--tasks", ",".join(case["tasks"]), "--include-path", task_folder
    result = k3_json("eval", source, *tasks, "--samples", samples, *options, *more)
    return {f"{score['task']}/{score['metric']}": score for score in result["scores"]}, answers_in(samples)


def assert_as_on_the_export(run, task_folder, tmp_path, cases, layouts):
    command = [sys.executable, "-m", "tests.support.hf_route", export(run, tmp_path / "export"), task_folder]
    environment = os.environ | {"PYTHONPATH": f"{TRANSFORMERS}:{ROOT}"}
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    for case, layout, theirs in zip(cases, layouts, json.loads(done.stdout.splitlines()[-1]), strict=True):
        scores, answers = scored(run, task_folder, tmp_path / "samples.jsonl", case, *layout)
        assert_same_answers(answers, theirs["answers"])
        expected = {
            f"{task}/{key.removesuffix(',none').replace(',', '/')}": value
            for task, values in theirs["results"].items()
            for key, value in values.items()
            if "," in key and "_stderr" not in key
        }
        assert {name: score["value"] for name, score in scores.items()} == pytest.approx(expected, rel=1e-4)
    return answers


@pytest.mark.peers
def test_a_checkpoint_scores_as_its_export_does_by_the_harnesss_own_model(base, task_folder, tmp_path):
    """In the first case most contexts are longer than the window."""
    cases = [{"tasks": ALL, "max_length": 40, "num_fewshot": 2, "limit": 5}, {"tasks": ALL}]
    answers = assert_as_on_the_export(base, task_folder, tmp_path, cases, [["parallel.tp=2", "parallel.pp=2"], []])
    assert {f" {colour}" for colour in COLOURS.values()} & set(flat(answers["write"]))


@pytest.mark.peers
def test_so_it_does_with_the_chat_template(tuned, task_folder, tmp_path):
    chat = {"tasks": ["pick", "write"], "apply_chat_template": True}
    answers = assert_as_on_the_export(tuned, task_folder, tmp_path, [chat | {"num_fewshot": 1}, chat], [[], []])
    assert set(COLOURS.values()) & set(flat(answers["write"]))


@pytest.mark.slow
def test_an_export_and_a_checkpoint_in_another_layout_score_alike(base, task_folder, tmp_path):
    case = {"tasks": ALL, "max_length": 40}
    before = contents(base)
    scores, answers = scored(base, task_folder, tmp_path / "a.jsonl", case, "parallel.dp=2", "parallel.ep=2")
    assert contents(base) == before
    assert scores["pick/acc"]["value"] > 0.5 and scores["pick/acc"]["is_subtask"]
    assert (scores["colours/acc"]["documents"], scores["colours/acc"]["is_subtask"]) == (12, False)
    assert_same_answers(answers, scored(export(base, tmp_path / "export"), task_folder, tmp_path / "b.jsonl", case)[1])


@pytest.mark.slow
def test_scores_with_other_settings_are_recorded_under_names_of_their_own(base, task_folder, tmp_path):
    run = shutil.copytree(base, tmp_path / "run")
    table = k3("eval", run, "--tasks", "pick", "--include-path", task_folder, "--limit", 3, "--record").stdout
    history = score_history(RunDir(run))
    assert list(history) == ["pick.limit_3/acc", "pick.limit_3/acc_norm"]
    assert f"{history['pick.limit_3/acc'][40].value:.4f}" in table


@pytest.mark.slow
def test_an_unsafe_task_within_a_group_is_refused_too(base, task_folder):
    assert "--confirm-run-unsafe-code" in refusal("eval", base, "--tasks", "hacks", "--include-path", task_folder)


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["data.seq_len=64"], "--max-length"),
        (["slurm.nodes=2"], "without --slurm"),
        (["benchmarks.tasks=[]"], "names no task"),
    ],
)
def test_what_would_have_no_effect_is_refused(base, overrides, message):
    with pytest.raises(InputError, match=message):
        Benchmarking(Request(str(base), None, ["benchmarks.tasks=hellaswag", *overrides]), print)


def test_a_runs_consent_to_unsafe_code_is_not_the_commands(base, task_folder, tmp_path):
    run = RunDir(shutil.copytree(base, tmp_path / "run"))
    own = {"tasks": ("hack",), "include_path": str(task_folder), "confirm_run_unsafe_code": True}
    run.save_config(run.config().replace(benchmarks=own))
    with pytest.raises(InputError, match="the task hack runs code"):
        Benchmarking(Request(str(run), None, ["benchmarks.tasks=hack"]), print)
