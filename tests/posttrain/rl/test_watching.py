"""Named parts of a reward, pass@k and the dump of all rollouts, in real runs."""

import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from k3train import Run, load_config
from k3train.checkpoint.store.tiers import committed
from k3train.errors import EXIT_STOPPED, InputError
from k3train.monitoring.metric_names import named_metrics
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import part_metrics
from k3train.posttrain.rl.pass_at_k import pass_at_k, reported_ks
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json
from tests.support.engines import KEY, serving
from tests.support.judges import judging, verdict
from tests.support.policies import talk, talking
from tests.support.ranks import on_ranks
from tests.support.training import run_loop

PARTED = "{environment: 'tests.support.parted_scores:PartedTalk', domain: parted, effort_budget: 1.5}"
SETTINGS = (
    f"rl.tasks=[{PARTED}, {talk('domain: plain', 'options: {trouble: throw}')}]",
    *("train.steps=3", "train.eval_sequences=4", "checkpoint.every_steps=2"),
    *("rl.dump_rollouts=true", "rl.eval_answers=3", "rl.pass_score=0.5"),
)


def watched_run(folder, model, *overrides, **options):
    return run_loop(talking(folder, model, *SETTINGS, *overrides), **options)


@pytest.fixture(scope="module")
def watched(tmp_path_factory, terse):
    folder = tmp_path_factory.mktemp("watched") / "run"
    assert watched_run(folder, terse) == 0
    return Run(folder)


def rl_settings(*overrides):
    return load_config("tiny-rl", overrides).rl


def test_pass_at_k_is_the_mean_over_all_subsets_of_k_answers():
    scores = [0, 1, 0.5, 0, 0.7 + 0.2 + 0.1, 0]
    estimates = pass_at_k(scores, rl_settings("rl.pass_at=[1,2,5,7]"))
    subsets = {k: itertools.combinations(scores, k) for k in (1, 2, 5)}
    assert estimates == pytest.approx({k: statistics.mean(max(s) > 0.9 for s in each) for k, each in subsets.items()})
    assert pass_at_k(scores, rl_settings("rl.pass_score=0.5")) == {1: 0.5}
    assert (reported_ks(rl_settings()), reported_ks(rl_settings("rl.eval_answers=6"))) == ([], [1, 2, 4, 6])


@pytest.mark.parametrize(
    ("wrong", "message"), [("rl.pass_at=8", "needs rl.eval_answers=8"), ("rl.eval_temperature=0", "is greedy")]
)
def test_settings_that_cannot_give_pass_at_k_are_refused(wrong, message):
    with pytest.raises(InputError, match=message):
        rl_settings("rl.eval_answers=4", wrong)


def test_the_curves_are_the_means_of_what_the_dump_holds(watched):
    _check_curves_against_dump(watched)


@pytest.mark.slow
def test_so_they_are_with_an_engine_and_ranks_that_hold_no_rollouts(tmp_path, terse):
    with serving(terse) as server:
        settings = f"rl.engine.urls=[{server.url}]", "parallel.pp=2", "parallel.dp=2", "rl.engine.max_staleness=1"
        assert watched_run(tmp_path / "run", terse, *settings, environment={"VLLM_API_KEY": KEY}) == 0
    _check_curves_against_dump(Run(tmp_path / "run"))


def _check_curves_against_dump(watched):
    assert any(rollout["fault"] for rollout in watched.rollouts())
    for line in watched.metrics():
        values = defaultdict(list)
        scores = defaultdict(list)
        rollouts = list(watched.rollouts(line["step"]))
        assert len(rollouts) == line["dump_lines"] + line.get("val_dump_lines", 0)
        for rollout in rollouts:
            if rollout["reward"] is None:
                continue
            assert len(rollout["tokens"]) == len(rollout["log_probs"]) > rollout["length"]
            assert sum(map(bool, rollout["token_steps"])) == rollout["length"]
            prefix = "val_" if rollout["split"] == "validation" else ""
            figures = {f"{prefix}reward": rollout["reward"]}
            figures |= {f"{prefix}reward_part/{name}": value for name, value in rollout["parts"].items()}
            figures |= {f"reward_term/{name}": value for name, value in rollout["terms"].items()}
            for (name, value), suffix in itertools.product(figures.items(), ("", "/" + rollout["domain"])):
                values[name + suffix].append(value)
            if prefix:
                scores[rollout["group"], rollout["domain"]].append(rollout["score"])
        for ((_, domain), each), k in itertools.product(scores.items(), (1, 2, 3)):
            if passes := [max(subset) >= 0.5 for subset in itertools.combinations(each, k)]:
                values[f"val_pass@{k}"].append(statistics.mean(passes))
                values[f"val_pass@{k}/{domain}"].append(statistics.mean(passes))
        logged = {name: value for name, value in line.items() if "reward" in name or "pass@" in name}
        assert logged == pytest.approx({name: statistics.mean(each) for name, each in values.items()})
        trained = [rollout for rollout in rollouts if rollout["trained"]]
        assert (len(trained), sum(rollout["length"] for rollout in trained)) == (line["rollouts"], line["tokens"])
    assert min(line["reward_term/budget"] for line in watched.metrics()) < 0
    assert {line["reward_part/odd"] for line in watched.metrics() if "reward_part/odd" in line} == {0.25}


@pytest.mark.slow
def test_every_view_shows_the_parts(watched, tmp_path):
    names = {name for line in watched.metrics() for name in named_metrics(line)}
    wanted = "reward_parts/heard", "reward_parts_by_domain/parted/odd", "reward_terms/budget", "pass_at_k/pass_at_2"
    assert names >= {*wanted, "reward_parts_validation/heard"}
    summary = k3_json("report", watched.dir)
    assert summary["val_pass_at"]["2"] == pytest.approx(watched.metrics()[-1]["val_pass@2"])
    assert summary["reward_parts"]["odd"] == 0.25
    k3("report", watched.dir, "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "named parts, and pass@k, by step" in page and "<td>part heard</td>" in page and ", budget " in page
    shown = k3("rollouts", watched.dir, "--step=3", "--split=validation", "--domain=parted", "--limit=2").stdout
    assert shown.count("step 3, validation") == shown.count("(heard ") == 2
    printed = k3("rollouts", watched.dir, "--json").stdout
    assert list(map(json.loads, printed.splitlines())) == list(watched.rollouts())


def _episodes(run):
    varying = "attempt", "time", "log_probs"
    return [{name: value for name, value in each.items() if name not in varying} for each in run.rollouts()]


@pytest.mark.slow
def test_neither_the_layout_nor_a_resume_changes_the_parts_or_the_dump(watched, tmp_path, terse):
    run = Run(tmp_path / "run")
    assert watched_run(run.dir, terse, "parallel.dp=3", stop_after=2) == EXIT_STOPPED
    for _ in range(2):
        assert watched_run(run.dir, terse, "parallel.dp=2") == 0
        committed(RunDir(run.dir))[-1].folder.remove_tree()
    assert _episodes(run) == _episodes(watched)
    assert {each["status"] for each in run.rollouts(3, all_attempts=True)} == {"kept", "replaced"}
    for line, expected in zip(run.metrics(), watched.metrics(), strict=True):
        names = [name for name in expected if "reward" in name or "pass@" in name]
        assert [line[name] for name in names] == [expected[name] for name in names]


@pytest.mark.slow
def test_eval_repeats_the_validation_and_is_greedy_on_request(watched):
    line = watched.metrics()[-1]
    options = {"cwd": Path(__file__).parents[3]}
    result = k3_json("eval", watched.dir, "--sequences=4", **options)
    assert result["pass_at"] == pytest.approx({str(k): line[f"val_pass@{k}"] for k in (1, 2, 3)})
    assert result["domains"]["parted"]["parts"]["heard"] == pytest.approx(line["val_reward_part/heard/parted"])
    greedy = "eval", watched.dir, "--sequences=4", "rl.eval_answers=1", "rl.eval_temperature=0"
    text = k3(*greedy, **options).stdout
    assert "pass@1/parted" in text and "reward_part/heard" in text


@pytest.mark.slow
def test_greedy_validation_does_not_depend_on_the_random_numbers(tmp_path, terse):
    """The task holds out 6 problems, so each of them is asked twice."""
    settings = "train.steps=1", "train.eval_sequences=12", "rl.dump_rollouts=true", "rl.eval_temperature=0"
    assert run_loop(talking(tmp_path / "run", terse, *settings)) == 0
    rollouts = list(Run(tmp_path / "run").rollouts())
    distinct = {
        split: len({tuple(each["tokens"]) for each in rollouts if each["split"] == split})
        for split in ("train", "validation")
    }
    assert distinct["validation"] == 6 and distinct["train"] > 1


@pytest.mark.slow
def test_a_judged_rollout_is_dumped_once_with_its_verdicts(tmp_path):
    task = "rl.tasks=[{path: builtin:digits, judge_weight: 0.5, max_new_tokens: 4}]"
    settings = [task, "rl.prompts=3", "rl.answers=3", "rl.pause_share=1", "train.eval_sequences=0", "train.steps=1"]
    settings += ["parallel.dp=2", "rl.dump_rollouts=true", f"run.dir={tmp_path}/run", "mlflow.enabled=false"]
    with judging(lambda request: verdict(request.code, 9, 1)) as server:
        judge = f"judge.url={server.url}", "judge.model=m", "judge.probe=false"
        assert run_loop(load_config("tiny-rl", [*settings, *judge])) == 0
    (line,) = Run(tmp_path / "run").metrics()
    rollouts = list(Run(tmp_path / "run").rollouts())
    assert len(rollouts) == line["dump_lines"] and all(rollout["verdicts"] for rollout in rollouts)
    assert line["reward_term/judge"] == pytest.approx(0.25) == line["reward"] - line["reward_term/verifier"]


@pytest.mark.slow
def test_a_dump_that_cannot_be_written_costs_only_itself(watched, tmp_path, terse):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "rollouts").touch()
    assert watched_run(tmp_path / "run", terse, "parallel.dp=2") == 0
    lines = Run(tmp_path / "run").metrics()
    assert [line["batch_hash"] for line in lines] == [line["batch_hash"] for line in watched.metrics()]
    assert sum(event["count"] for event in events(tmp_path / "run", "dump_failed")) == len(list(watched.rollouts()))


def _metrics_of_many_parts(config):
    """Each of 4 rollouts has 20 parts of its own."""
    mesh = Mesh(config.parallel, torch.device("cpu"))
    prompt_ref = PromptRef(0, 0, 0, None)
    own = [
        Rollout(prompt_ref, answer, RolloutPhase.DONE, parts={f"p{n:02d}": n for n in range(answer, 80, 4)})
        for answer in range(mesh.world.rank, 4, mesh.world.size)
    ]
    groups = FinishedGroups(mesh, [prompt_ref], 4, own, lambda _: None)
    return part_metrics([groups], config, groups.done)


@pytest.mark.slow
def test_all_ranks_chart_the_same_first_parts_and_count_the_rest():
    expected = {f"reward_part/p{n:02d}": n for n in range(64)} | {"uncharted_parts": 16}
    assert on_ranks(3, _metrics_of_many_parts, load_config("tiny-rl", ["parallel.dp=3"])) == [expected] * 3
