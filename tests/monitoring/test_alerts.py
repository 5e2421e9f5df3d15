"""Alerts, against a real webhook server."""

import os
import stat
import time

import pytest

from k3train import load_config
from k3train.config.serialize import as_yaml
from k3train.errors import InputError
from k3train.launch.validate import check_run
from k3train.monitoring import alerts
from k3train.monitoring.alerts import Alerts, follow
from k3train.monitoring.webhook import Undelivered, post
from tests.support.services import free_ports
from tests.support.written_runs import HOSTILE, FakeRun, listening


@pytest.fixture
def webhook(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    with listening() as server:
        yield server


def live(tmp_path, webhook, *overrides):
    """Returns a live run whose last step ended a moment ago."""
    return (
        FakeRun(tmp_path / "run", f"alerts.webhook={webhook.url}", *overrides, ago=16)
        .start()
        .steps(1, 3)
        .lease("running")
    )


def test_each_thing_is_sent_once_across_restarts_and_outages(tmp_path, webhook):
    fake = live(tmp_path, webhook)
    reports = []
    delays = []
    fake.fault("killed", reason="an old fault").start(ready=None)
    Alerts(fake.run, fake.run.events.size()).send(last=False)
    assert webhook.texts == []

    fake.fault("hang").start(ready=None)
    webhook.statuses += [500, 429, 503]
    assert follow(Alerts(fake.run, 0), lambda delay: delays.append(delay) or len(delays) == 4, reports.append)
    assert (delays, reports) == ([7, 14, 28, 1], ["the webhook answered with status 500"])
    assert len(webhook.texts) == 1 and webhook.texts[0].startswith("run: stalled after step 1, fault (hang): rank 1")

    fake.event("spike", step=9, loss=8.0, expected=2.0).end("finished")
    webhook.statuses += [404, 404]
    assert not follow(Alerts(fake.run, 0), lambda _: True, reports.append)
    for _ in range(2):
        Alerts(fake.run, 0).send(last=True)
    assert len(webhook.texts) == 2 and "spike" in webhook.texts[1] and "finished" in webhook.texts[1]
    assert reports[1] == "the webhook answered with status 404. Check alerts.webhook"


def test_a_crash_loop_is_rate_limited_and_its_end_gets_through(tmp_path, webhook):
    fake = live(tmp_path, webhook)
    for _ in range(25):
        Alerts(fake.fault("crash").start(ready=None).run, 0).send(last=False)
    assert len(webhook.texts) == 5
    Alerts(fake.fault("crash", action="fail").end("failed", reason="it gave up").run, 0).send(last=True)
    assert len(webhook.texts) == 6 and "and 15 more" in webhook.texts[5] and "failed: it gave up" in webhook.texts[5]


def test_a_stall_is_sent_once_and_so_is_its_end(tmp_path, webhook, monkeypatch):
    fake = live(tmp_path, webhook, "alerts.stall_minutes=1")
    Alerts(fake.run, 0).send(last=False)
    assert webhook.texts == []
    later = time.time() + 100
    monkeypatch.setattr(alerts.time, "time", lambda: later)
    fake.lease("running", after=100)
    for _ in range(2):
        Alerts(fake.run, 0).send(last=False)
    fake.steps(4, 4)
    for _ in range(2):
        Alerts(fake.run, 0).send(last=False)
    assert [text.split(":")[1].split(",")[0] for text in webhook.texts] == [" stalled", " advancing again"]


def test_a_validation_is_no_stall_while_it_advances(tmp_path, webhook, monkeypatch):
    fake = live(tmp_path, webhook, "alerts.stall_minutes=1")
    fake.event("evaluating", after=90, done=5, total=9, unit="sequences", step=4)
    for after, sent in ((10, 0), (100, 1)):
        fake.lease("running", after=after)
        monkeypatch.setattr(alerts.time, "time", lambda: fake.now)
        Alerts(fake.run, 0).send(last=False)
        assert len(webhook.texts) == sent


def test_many_lost_rollouts_or_verdicts_are_sent_once_and_so_is_their_return(tmp_path, webhook):
    fake = live(tmp_path, webhook).event("environment_failed", step=5, count=30, domain="mail", reason="no database")
    for step, (failed, lost) in enumerate([(9, 0), (30, 0), (30, 0), (5, 40), (30, 40), (1, 0), (0, 0)], 4):
        fake.steps(step, step, 1, failed=failed, rollouts=100 - failed, judge_asked=40, judge_lost=lost)
        Alerts(fake.run, 0).send(last=False)
    assert [text.split("\nk3 why")[0] for text in webhook.texts] == [
        "run: step 5 lost 30 of its 100 rollouts. The latest: 30 rollouts of mail failed in step 5: no database",
        "run: step 7 lost 40 of its 40 verdicts",
        "run: rollouts are coming in again, at step 9\nverdicts are coming in again, at step 9",
    ]


def test_only_the_chosen_topics_are_sent_and_a_stop_sends_nothing(tmp_path, webhook):
    fake = live(tmp_path, webhook, "alerts.topics=[failure,finish]").event("spike", step=9, loss=8.0, expected=2.0)
    Alerts(fake.fault("hang").start(ready=None).end("stopped", reason="k3 stop").run, 0).send(last=True)
    assert webhook.texts == []


def test_text_from_a_log_can_neither_mention_nor_format(tmp_path, webhook):
    Alerts(live(tmp_path, webhook).end("failed", reason=HOSTILE).run, 0).send(last=True)
    (body,) = webhook.bodies
    assert "&lt;!channel&gt;" in body["text"] and not any(
        bad in body["text"] for bad in ("<", "@here", "\x1b", "\nend")
    )
    assert body["mrkdwn"] is False and body["link_names"] is False


def test_the_url_is_kept_from_the_config_and_from_every_error(tmp_path, webhook, monkeypatch):
    config = load_config("tiny", [f"alerts.webhook={webhook.url}", f"run.dir={tmp_path / 'run'}"])
    assert "s3cr3t" not in as_yaml(config) + repr(config) and config.alerts.url() == webhook.url
    assert stat.S_IMODE(os.stat(config.alerts.webhook).st_mode) == 0o600
    mistakes = ["alerts.webhook=htp://host/s3cr3t", "alerts.webhook=https://a b/s3cr3t", "alerts=https://host/s3cr3t"]
    for mistake in [
        *mistakes,
        "alerts.webhook=[https://host/s3cr3t]",
        "slurm.setup=export K3_WEBHOOK=https://h/s3cr3t",
    ]:
        with pytest.raises(InputError) as refused:
            load_config("tiny", [mistake])
        assert "s3cr3t" not in str(refused.value)
    with pytest.raises(Undelivered, match=r"^[^/]*cannot be reached[^/]*$"):
        post(f"http://127.0.0.1:{free_ports(0)}/s3cr3t", ["text"])

    os.unlink(config.alerts.webhook)
    with pytest.raises(InputError, match="export K3_WEBHOOK"):
        check_run(config)
    monkeypatch.setenv("K3_WEBHOOK", webhook.url)
    assert config.alerts.url() == load_config("tiny").alerts.url() == webhook.url


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_the_url_may_come_from_any_editor(tmp_path, encoding):
    (tmp_path / "hook").write_bytes("https://example.org/a\r\n".encode(encoding))
    assert load_config("tiny", [f"alerts.webhook={tmp_path / 'hook'}"]).alerts.url() == "https://example.org/a"


def test_a_tier_that_keeps_failing_is_sent_once_and_a_blip_never(tmp_path, monkeypatch):
    def fail(after):
        fake.event("checkpoint_failed", after, tier="remote", step=1, reason="it has made no progress")

    fake = FakeRun(tmp_path / "run").start()
    with listening() as webhook:
        monkeypatch.setenv("K3_WEBHOOK", webhook.url)
        for recovery in ({"kind": "uploads_recovered"}, {"kind": "stopped", "step": 1, "reason": None}):
            fail(1800)
            fake.event(after=1, **recovery)
        for _ in range(3):
            fail(600)
            fake.event("upload_under_way", 450, step=1, sent=0, shards=8, has_advanced=False)
        fake.event("upload_under_way", 450, step=1, sent=2, shards=8, has_advanced=True).end("stopped")
        Alerts(fake.run, 0).send(last=True)
    failing, back, _ = webhook.texts[0].splitlines()
    assert "uploads to checkpoint.remote have failed for 1" in failing and back.endswith("work again")
