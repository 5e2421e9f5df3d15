"""Reinforcement learning and draft tuning in the terminal, the report and MLflow, on fake runs."""

import json
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest

from k3train.cli.render.oncall import list_lines, status_lines, why_lines
from k3train.cli.render.report import as_text
from k3train.monitoring import history
from k3train.monitoring.console import Console
from k3train.monitoring.format import step_line
from k3train.monitoring.history import RunHistory
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.monitoring.report.html import as_html
from k3train.monitoring.report.report import Report
from k3train.monitoring.report.rollouts import transcript_turns
from k3train.monitoring.state import state_of
from k3train.oncall.status import status
from k3train.oncall.why import why
from k3train.rundir import RunDir
from k3train.rundir.samples import MAX_BYTES, nearest_samples, read_samples, write_samples
from tests.support.commands import k3, k3_json, refusal
from tests.support.mlflow_servers import runs_of
from tests.support.written_runs import HOSTILE, FakeRun

TASKS = "rl.tasks=[{path: sums.jsonl, domain: sums}, {environment: mailbox, domain: mail}]"


def sample(text):
    return {"domain": "sums", "prompt": "1+1=", "messages": [{"role": "assistant", "content": text}], "reward": 1.0}


def learn(fake, first, last, **more):
    for step in range(first, last + 1):
        reward = step / 50 - 0.1
        line = {"loss": -0.01 * (step % 2), "grad_norm": 1.0, "lr": 1e-3, "rollouts": 16, "reward": reward}
        line |= {"length": 12.5, "staleness": 0.25, "reward/sums": 2 * reward, "reward/mail": 0.0}
        validated = {"val_reward": 0.375, "val_reward/sums": 0.75} if step % 10 == 0 else {}
        fake.steps(step, step, after=3 if validated else 0, **line, **validated, **more)
    return fake


@pytest.fixture
def fake(tmp_path):
    return learn(FakeRun(tmp_path / "rl", TASKS, "train.steps=40").start(), 1, 25)


def test_every_view_leads_with_the_reward(fake, tmp_path):
    for step in (23, 24, 25):
        fake.event("environment_failed", step=step, count=2, domain="mail", reason=HOSTILE)
    fake.event("verdicts_lost", step=25, count=5, reason="status 503")
    fake.event("rollouts_restarted", step=25, prompts=1, reason="rl.tasks has changed").end("stopped", reason="asked")
    metrics = "0.400, length 12.5, staleness 0.25, validation reward 0.375"
    now = status(fake.run)
    for lines in (status_lines(now), why_lines(why(fake.run))):
        text = " ".join(" ".join(lines).split())
        assert f"reward {metrics}" in text and "loss" not in text
        assert "(one of 3): 2 rollouts of mail failed in step 25" in text and "5 of the judge's verdicts" in text
    other = status(FakeRun(tmp_path / "plain").start().steps(1, 2).end("stopped").run)
    head, first, second = list_lines([now, other])
    assert first.index("0.400") == head.index("REWARD") and second.index("0.5000") == head.index("LOSS")
    assert "LOSS" not in list_lines([now])[0] and "REWARD" not in list_lines([other])[0]
    line = fake.run.metrics.entries()[19]
    assert step_line(line, 40).startswith("step 20/40  reward 0.300  length 12.5  staleness 0.25  256 tokens/s")
    assert step_line(line, 40).endswith("validation reward 0.375")

    report = Report(RunHistory(fake.run).update(), state_of(fake.run))
    text = as_text(report, 100, unicode=True)
    assert f"reward {metrics}" in text and "\nReward\n      0.4" in text and "-0.08" in text and "Loss" not in text
    assert report.summary()["lost_seconds"]["validation"] == pytest.approx(6)
    assert [incident["text"].partition(":")[0] for incident in report.incidents][:3] == [
        "6 rollouts of mail failed in steps 23 to 25",
        "5 of the judge's verdicts went missing in step 25",
        "the paused rollouts of 1 prompt start again in step 25",
    ]


def test_a_step_without_means_and_metrics_that_begin_late(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_BLOCK_BYTES", 500)
    fake = FakeRun(tmp_path / "rl", TASKS).start().steps(1, 9, rollouts=0, loss=0.0, grad_norm=0.0, lr=0.1)
    assert "reward none" in step_line(fake.run.metrics.entries()[-1], 9)
    assert "reward none" in " ".join(" ".join(status_lines(status(fake.run))).split())
    past = RunHistory(fake.run).update()
    assert "reward none" in as_text(Report(past, state_of(fake.run)), 100, unicode=False)
    learn(fake, 10, 20)
    report = Report(past.update(), state_of(fake.run))
    assert report.curve("reward/sums", 99).steps.tolist() == list(range(10, 21))
    assert report.curve("val_reward", 99).steps.tolist() == [10, 20]


def test_a_draft_shows_its_accepted_length_beside_its_loss(tmp_path):
    metrics = {"accepted_length": 2.5, "val_accepted_length": 2.25, "grad_norm": 1.0, "lr": 0.1}
    run = FakeRun(tmp_path / "draft").start().steps(1, 4, **metrics).end("stopped").run
    report = as_text(Report(RunHistory(run).update(), state_of(run)), 100, unicode=True)
    for text in (step_line(run.metrics.entries()[-1], 4), "\n".join(status_lines(status(run))), report):
        assert "0.2500" in text and "accepted length 2.50" in text and "validation accepted length 2.25" in text


def test_a_fault_of_every_step_does_not_flood_the_terminal(fake, tmp_path, capsys):
    console = Console(fake.run, 40, tmp_path / "log")
    for step in range(26, 36):
        fake.event("verdicts_lost", 10, step=step, count=1, reason="status 503")
    console.close()
    assert [line.split()[-3] for line in capsys.readouterr().out.splitlines()] == ["26:", "32:"]


def test_samples_stay_small_and_keep_their_ends(tmp_path):
    run = RunDir(tmp_path)
    turns = [{"role": "tool", "content": f"{n} {'é' * 999}"} for n in range(5000)]
    given = [sample("first" + "x" * 10**7 + "last"), sample("") | {"messages": turns}, sample("a") | {"score": 1e999}]
    write_samples(run, 7, 2, given)
    assert (tmp_path / "samples/step-00000007.json").stat().st_size <= MAX_BYTES
    long, many, short = read_samples(run, 7).samples
    text = long["messages"][0]["content"]
    assert text.startswith("first") and text.endswith("last") and "characters left out" in text
    assert many["messages"][-1] == turns[-1] and "[4,900 left out]" in [p.text for p in transcript_turns(many)]
    assert short == sample("a") | {"score": None}
    (tmp_path / "samples/step-00000008.json").write_text(json.dumps({"version": 2, "samples": [{}]}))
    (tmp_path / "samples/step-00000009.json").write_text('{"version": 1, "sam')
    assert nearest_samples(run, 9).step == 7


def test_samples_of_version_1_are_read():
    found = read_samples(RunDir(Path(__file__).parents[1] / "frozen/v1/monitoring"), 10)
    assert (found.attempt, found.samples[0]["reward"]) == (1, 1)
    assert [tuple(turn) for turn in transcript_turns(found.samples[0])] == [
        ("user", "Tell Ann.", False),
        ("assistant thinks", "By mail.", True),
        ("assistant calls", 'send({"to": "Ann"})', True),
        ("tool", "sent", False),
        ("assistant", "Done.", True),
        ("judge", "answer 1 beats answer 0, 9 to 2\n  9 to 2, weight 3: Ann is told", False),
    ]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag, *dict(attributes)]

    def handle_data(self, data):
        self.text += data


def test_what_the_model_wrote_stays_text(fake):
    run = fake.run
    assert "has kept no rollouts" in refusal("data", "show", run, "--step", 3)
    write_samples(run, 10, 1, [sample("ten")])
    write_samples(run, 20, 1, [sample("2"), sample(f"</pre>{HOSTILE} http://me:s3cr3t@db/") | {"problem": HOSTILE}])
    page = Page(as_html(Report(RunHistory(run).update(), state_of(run))))
    assert not {"script", "onerror"} & set(page.tags) and "</pre><script>window.ran=1</script>" in page.text
    shown = k3("data", "show", run, "--step", 18).stdout
    assert shown.startswith("step 20, the nearest to 18") and "    . 1+1=\n  assistant\n    + 2\n" in shown
    assert "\n    + end" in shown and not any(bad in shown + page.text for bad in ("\x1b", "\u202e", "s3cr3t"))
    assert k3_json("data", "show", run, "--step", 9, "--rows", 0)["rows"] == [{"row": 0} | sample("ten")]


def test_tool_names_and_verdicts_cannot_steer_a_terminal():
    message = {"role": "assistant", "tool_calls": [{"function": {"name": HOSTILE, "arguments": "{}"}}]}
    rubric = [{"a": 1, "b": 2, "weight": 1, "criterion": HOSTILE}]
    verdict = {"a": 0, "b": 1, "totals": [1, 2], "winner": 1, "rubric": rubric}
    call, judged = transcript_turns({"messages": [message], "verdicts": [verdict], "entry": 0})
    for turn in (call, judged):
        assert r"\x1b[2J\u202e" in turn.text and turn.text.replace("\n", "").isprintable()


@pytest.mark.xdist_group("slurm")
def test_mlflow_gets_the_curves_and_each_branchs_rollouts(fake, mlflow_server, monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)
    for step in (10, 20):
        write_samples(fake.run, step, 1, [sample(f"old {step}")])
    mlflow_sync = MlflowSync(fake.run, mlflow_server)
    mlflow_sync.sync()
    fake.now = time.time()
    learn(fake.rollback(12), 13, 22)
    mlflow_sync.sync()
    write_samples(fake.run, 20, 1, [sample("new 20")])
    mlflow_sync.sync()
    (old, new), chart = runs_of(mlflow_server, fake)
    assert chart(old, "reward/train") == chart(old, "at_a_glance/reward") == [(n, n / 50 - 0.1) for n in range(1, 26)]
    assert chart(old, "reward/validation_by_domain/sums") == [(10, 0.75), (20, 0.75)]
    assert {"length/mean", "staleness/mean", "reward/by_domain/mail", "loss/train"} <= new.data.metrics.keys()
    assert "at_a_glance/length" in new.data.metrics and "at_a_glance/loss" not in old.data.metrics
    assert {item.dataset.name for item in old.inputs.dataset_inputs} == {"sums.jsonl", "mailbox"}
    for run, texts in ((old, ["old 10", "old 20"]), (new, ["new 20"])):
        folder = fake.run.path / run.info.run_id
        folder.mkdir()
        pages = sorted(Path(connect(mlflow_server).download_artifacts(run.info.run_id, "rollouts", folder)).iterdir())
        assert [Page(page.read_text()).text.strip()[-6:] for page in pages] == texts
