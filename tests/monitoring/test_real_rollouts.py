"""A judged task through k3 train, with a real judge's server and a real MLflow."""

from pathlib import Path

import pytest

from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json, refusal
from tests.support.judges import judging, verdict
from tests.support.mlflow_runs import tracked

KEY = "sk-s3cr3t"


def by_first_byte(request):
    if not request.code:
        return "OK"
    return verdict(request.code, *(ord(text[:1] or " ") % 11 for text in request.answers))


@pytest.mark.xdist_group("slurm")
def test_a_judged_run_from_the_command_to_mlflow(tmp_path, mlflow_server):
    run = RunDir(tmp_path / "judged")
    tasks = "rl.tasks=[{path: builtin:digits, domain: judged, judge_weight: 1}, {path: builtin:digits, domain: sums}]"
    sizes = ["rl.prompts=4", "rl.answers=3", "rl.max_new_tokens=4", "train.steps=4", "train.eval_sequences=4"]
    with judging(lambda request: (401, {"error": "who are you?"}, {})) as server:
        command = ["train", "tiny-rl", f"run.dir={run}", "model.num_hidden_layers=2", tasks, *sizes]
        command += [f"mlflow.uri={mlflow_server}", f"mlflow.experiment={tmp_path.name}"]
        command += [
            f"judge.url={server.url}",
            "judge.model=m",
            "judge.retries=0",
            "judge.concurrency=1",
            "judge.probe=false",
        ]
        assert "who are you?" in refusal(*command) and not run.exists()
        server.requests.clear()
        server.rule = lambda request: "No verdict." if len(server.requests) == 2 else by_first_byte(request)
        shown = k3(*command, env={"OPENAI_API_KEY": KEY}).stdout
    assert {request.headers["Authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    assert not [file for file in run.path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]

    records = run.metrics.entries()
    assert sum(record["judge_asked"] for record in records) == len(server.requests) - 1
    assert sum(record["judge_lost"] for record in records) == len(events(run.path, "verdicts_lost")) == 1
    assert "1 of the judge's verdicts went missing" in shown and "validation reward" in shown
    assert f"step 4/4  reward {records[-1]['reward']:.3f}  length" in shown
    assert k3_json("status", run)["reward"] == records[-1]["reward"]
    assert "\n  judge\n    . answer " in k3("data", "show", run, "--step", 4).stdout

    client, found, chart = tracked(mlflow_server, tmp_path.name)
    for key, name in {
        "reward": "reward/train",
        "staleness": "staleness/mean",
        "judge_asked": "judge/asked",
        "groups": "groups/sampled",
    }.items():
        assert chart(name) == [(record["step"], record[key]) for record in records]
    assert {
        "reward/by_domain/judged",
        "reward/validation",
        "length/mean",
        "judge/first_wins",
    } <= found.data.metrics.keys()
    files = Path(client.download_artifacts(found.info.run_id, "", str(tmp_path)))
    assert "weight 2: right" in (files / "rollouts/step-00000004.html").read_text()
    assert "Sample rollouts of step 4" in (files / "report.html").read_text()
