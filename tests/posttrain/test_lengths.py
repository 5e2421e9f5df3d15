"""``k3 lengths``, its file, and ``k3 eval`` with tasks."""

import json
import os
import re
import shutil
import signal
import sys

import pytest

import k3train
from k3train.errors import InputError
from k3train.posttrain.environments import dispatch
from k3train.posttrain.environments.builtin import riddles
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rollout import Rollout
from k3train.rundir.events import Answered, Progressed
from k3train.storage import locate
from k3train.workflows import eval_rollouts
from k3train.workflows.rollout_stats import ResumableRolloutStats
from tests.support.commands import k3, k3_json
from tests.support.services import ROOT, running, wait_for
from tests.support.training import run_loop

FROZEN = ROOT / "tests/frozen/v1/lengths.json"
UNFINISHED = ROOT / "tests/frozen/v1/lengths.json.unfinished"
SMALL = ["model.num_hidden_layers=2", "model.attn_res_block_size=1", "rl.prompts=4", "rl.answers=4"]
SMALL += ["mlflow.enabled=false", "train.steps=1", "train.eval_sequences=128"]
# Problem n allows n + 1 tokens, the third can be made to hang, and the verifier of the last one throws.
UNEVEN = """
import os, time, k3train

class Uneven(k3train.Environment):
    def __len__(self):
        return 4

    def start(self, index):
        if index == 2 and os.path.exists("hang"):
            open("hanging", "w").close()
            time.sleep(100)
        self.state = index
        return k3train.Problem("go", max_tokens=index + 1, id=f"p{index}")

    def verify(self):
        return self.state / (self.state != 3)
"""
# The k3 command, printing its progress often.
K3_WITH_PROGRESS = """
import runpy
from k3train.monitoring import progress

assert progress._FIRST_LINE_SECONDS and progress._SECONDS_BETWEEN_LINES
progress._FIRST_LINE_SECONDS = progress._SECONDS_BETWEEN_LINES = 0.2
runpy.run_module("k3train", run_name="__main__")
"""


def references(file, *more):
    tasks = "rl.tasks=[builtin:riddles, {path: builtin:riddles, domain: mute}]"
    return ReferenceLengths(k3train.load_config("tiny-rl", [tasks, f"rl.reference_lengths={file}", *more]))


def test_a_version_1_file_gives_a_problem_its_length_or_its_own_or_the_median():
    known = references(FROZEN, "rl.effort_budget=2")

    def of(name, own=None, task=0, thinking=True):
        return known.of(
            Rollout(PromptRef(0, task, 0, None), 0, id=name, reference_length=own, counts_thinking=thinking)
        )

    assert [of(dispatch.start(riddles(), 0).id), of("b", 7), of("new", 7), of("new"), of("silent")] == [
        *(12.5, 100, 7, 30, 30)
    ]
    assert [of("a", task=1), of("a", thinking=False), of("a", 7, thinking=False)] == [None, None, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist. Make it with k3 lengths"),
        ('{"prompt": "a"}', "is not a file from k3 lengths"),
        (FROZEN.read_text()[:90], "not valid JSON"),
        (FROZEN.read_text().replace("30", "-1"), "the length of a must be"),
        (FROZEN.read_text().replace('n": 1', 'n": 2'), "has format version 2"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_if_it_is_needed(tmp_path, text, message):
    if text:
        (tmp_path / "l.json").write_text(text)
    references(tmp_path / "l.json")
    with pytest.raises(InputError, match=f"rl.reference_lengths: .*{message}"):
        references(tmp_path / "l.json", "rl.effort_budget=2")


def test_what_is_refused_before_any_sampling(tmp_path):
    (problems := tmp_path / "problems.jsonl").write_text('{"prompt": "a", "answer": 1}')
    trained = [f"model.pretrained={ROOT / 'tests/golden/a'}"]
    for recipe, overrides, out, message in [
        ("tiny", trained, tmp_path / "l", "no rl.tasks"),
        ("tiny-rl", [], tmp_path / "l", "model.pretrained=RUN"),
        ("tiny-rl", trained, tmp_path, "is a folder"),
        ("tiny-rl", trained, problems, "exists and is not from k3 lengths"),
        ("tiny-rl", trained, problems / "l", "cannot be written"),
    ]:
        with pytest.raises(InputError, match=message):
            eval_rollouts.lengths(k3train.load_config(recipe, overrides), str(out), 1, None)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rl") / "run"
    assert run_loop(k3train.load_config("tiny-rl", [*SMALL, f"run.dir={folder}"])) == 0
    return folder


def test_lengths_are_each_problems_own_through_a_fault_and_a_signal(run, tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    overrides = [*SMALL, f"model.pretrained={run}", "rl.tasks=[{environment: uneven:Uneven}]", "rl.prompts=2"]
    overrides += ["rl.effort_budget=1", f"rl.reference_lengths={tmp_path / 'l.json'}"]
    command = ["lengths", "tiny-rl", *overrides, f"run.dir={run}", "--out", "l.json", "--answers", 3, "--json"]
    (tmp_path / "hang").touch()
    log = tmp_path / "stderr"
    launcher = [sys.executable, "-c", K3_WITH_PROGRESS, *command]
    with log.open("w") as stderr, running(launcher, cwd=tmp_path, stderr=stderr) as first:
        wait_for((tmp_path / "hanging").exists, "the second wave")
        wait_for(lambda: "2 of 4 problems" in log.read_text(), "the launcher to get the first wave")
        os.killpg(first.pid, signal.SIGTERM)
        assert first.wait(60) == 1 and "the same command goes on" in log.read_text()
    (tmp_path / "hang").unlink()

    done = k3(*command, "parallel.dp=2", "parallel.ep=2", cwd=tmp_path)
    assert "going on after 2 of 4 problems" in done.stderr and not (tmp_path / "l.json.unfinished").exists()
    assert re.search(r"3 answers failed.*ZeroDivisionError.*uneven.py:\d+", done.stderr) and "cut short" in done.stderr
    assert {"answers": 9, "failed": 3, "reward": 1}.items() <= json.loads(done.stdout).items()
    known = ReferenceLengths(k3train.load_config("tiny-rl", overrides))
    assert [known.of(Rollout(PromptRef(0, 0, n, None), 0, id=f"p{n}")) for n in range(4)] == [1, 2, 3, 2]


def kept(file, *overrides, answers=2):
    return ResumableRolloutStats(k3train.load_config("tiny-rl", overrides), answers, None, locate(file))


def test_a_version_1_unfinished_file_is_taken_up_and_keeps_whole_waves_only(tmp_path):
    tally = kept(file := shutil.copy(UNFINISHED, tmp_path), "rl.prompts=1", "parallel.dp=2")
    row = {"task": 0, "id": "c", "length": 5, "counts_thinking": False, "generated": 5, "truncated": False}
    tally.add_event(Answered(rows=[row | {"score": 1, "fault": None}]))
    tally.save()
    assert (kept(file).done, kept(file).lengths) == (2, {("general", False): {"a": [3, 4], "b": [7, 7]}})
    tally.add_event(Progressed(done=3, problems=1000))
    tally.save()
    assert (kept(file).done, kept(file).total["answers"], kept(file).lengths["general", False]["c"]) == (3, 5, [5])


def test_an_unfinished_file_of_anything_else_is_refused_and_left(tmp_path):
    with pytest.raises(InputError, match=r"--answers: 2 -> 3, rl.temperature: 1.0 -> 0.5\). To begin again"):
        kept(UNFINISHED, "rl.temperature=0.5", answers=3)
    with pytest.raises(InputError, match="begun with 1,000 problems, and there are now 999"):
        kept(UNFINISHED).add_event(Progressed(done=2, problems=999))
    text = UNFINISHED.read_text()
    for wrong, message in [(text[:99], "damaged"), ("[]", "damaged"), (text.replace('n": 1', 'n": 2'), "version 2")]:
        (tmp_path / "u").write_text(wrong)
        with pytest.raises(InputError, match=message):
            kept(tmp_path / "u")


@pytest.mark.slow
def test_eval_repeats_a_runs_validation_and_takes_new_tasks_and_datasets(run, tmp_path, text_data):
    line = k3train.Run(run).metrics()[-1]
    result = k3_json("eval", run, "--sequences", 128)
    assert (result["step"], result["answers"], result["reward"]) == (1, 128, pytest.approx(line["val_reward"]))
    assert result["length"] == pytest.approx(line["val_length"]) and result["reward"] > 0
    (tmp_path / "uneven.py").write_text(UNEVEN)
    tasks = "rl.tasks=[builtin:digits, {environment: uneven:Uneven, domain: new}]"
    domains = k3_json("eval", run, tasks, "parallel.dp=2", cwd=tmp_path)["domains"]
    assert [domains["general"]["answers"], domains["new"]["answers"], domains["new"]["reward"]] == [100, 3, 1]
    assert k3_json("eval", run, "--data", text_data, "--sequences", 2)["loss"] > 0
