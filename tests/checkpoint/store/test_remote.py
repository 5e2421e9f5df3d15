"""The remote tier, on a real S3 server."""

import contextlib
import os
import shutil
import socket
import threading
from functools import partial

import boto3
import pytest

from k3train.checkpoint import tier_state
from k3train.checkpoint.reader import find_damage
from k3train.checkpoint.store.catalog import choose
from k3train.rundir import RunDir
from k3train.storage import locate
from k3train.storage import s3 as s3_module
from tests.support.commands import events, k3, k3_json, refusal, training
from tests.support.services import wait_for
from tests.support.training import differing, quick, run_loop, saved_tensors

pytestmark = pytest.mark.xdist_group("s3")
SETTINGS = ["parallel.dp=2", "optim.schedule=constant", "optim.warmup_steps=0", "checkpoint.every_steps=2"]


def attempt(run, data, remote, *more, endpoint=None, **options):
    config = quick(run, data, *SETTINGS, f"checkpoint.remote={remote}", *more)
    return run_loop(config, environment={"AWS_ENDPOINT_URL": endpoint or os.environ["AWS_ENDPOINT_URL"]}, **options)


def listed(where):
    return {row["step"]: row["tiers"] for row in k3_json("checkpoint", "list", where)}


@pytest.mark.slow
@pytest.mark.promise
def test_a_run_goes_on_from_s3_alone_past_a_damaged_checkpoint(s3, text_data, tmp_path):
    assert attempt(tmp_path / "old", text_data, s3, "train.steps=4", "checkpoint.keep=2") == 0
    k3("checkpoint", "pin", tmp_path / "old", 2)
    assert attempt(tmp_path / "old", text_data, s3, "train.steps=10", "checkpoint.keep=2") == 0
    assert listed(tmp_path / "old") == {step: ["shared", "remote"] for step in (2, 8, 10)}
    file = locate(s3) / "checkpoints/step-00000010/rank-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "step 10 (remote): damaged" in k3("checkpoint", "verify", tmp_path / "old", status=1).stdout

    assert "run.dir=" in refusal("resume", s3)
    said = k3("resume", s3, f"run.dir={tmp_path / 'new'}").stdout
    assert (
        "skipped the checkpoint of step 10 in checkpoint.remote" in said
        and "resumed from the checkpoint of step 8" in said
    )
    assert differing(saved_tensors(tmp_path / "new"), saved_tensors(tmp_path / "old")) == []
    assert os.listdir(tmp_path / "new/model-files") and list(listed(s3)) == [2, 8, 10]
    assert find_damage(choose(s3, 10)) is None
    assert "holds the checkpoints of another run" in refusal("resume", tmp_path / "old", "train.steps=12")


@pytest.mark.slow
def test_a_damaged_shared_checkpoint_comes_from_s3_and_is_never_sent_there(s3, text_data, tmp_path):
    attempt(tmp_path, text_data, s3, "train.steps=4")
    locate(s3 + "/checkpoints/step-00000002").remove_tree()
    for file in tmp_path.glob("checkpoints/*/rank-00001.safetensors"):
        os.truncate(file, 100)
    assert attempt(tmp_path, text_data, s3, "train.steps=5") == 0
    assert [(event["step"], event["tier"]) for event in events(tmp_path, "resume")] == [(4, "remote")]
    assert [event["step"] for event in events(tmp_path, "checkpoint_damaged")] == [2] and list(listed(s3)) == [4, 5]


@contextlib.contextmanager
def stalling_on(word, endpoint):
    """The real server, except that a request with `word` in it is never answered."""

    def relay(source, target, watch):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not (watch and word in data[:200]):
                target.sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])))
                held.append(ends)
                for arguments in ((*ends, True), (*ends[::-1], False)):
                    threading.Thread(target=relay, args=arguments, daemon=True).start()

    held = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow
def test_an_upload_that_stalls_is_given_up_and_publishes_nothing(s3, s3_server, text_data, tmp_path):
    with stalling_on(b"rank-00001", s3_server.plain_endpoint) as endpoint:
        settings = "train.steps=2", "checkpoint.remote_timeout_seconds=10"
        assert attempt(tmp_path, text_data, s3, *settings, endpoint=endpoint) == 0
    reason = events(tmp_path, "checkpoint_failed")[0]["reason"]
    assert f"upload {s3}/checkpoints/step-00000002/rank-00001.safetensors: it has made no progress for 10 s" in reason
    assert events(tmp_path, "upload_abandoned") and listed(s3) == {}
    assert "up to date, with steps 2" in k3("sync", tmp_path).stdout and listed(s3) == {2: ["remote"]}


def until_s3_has_failed(thaw, module):
    """Steps go on for as long as S3 is away, and then it is brought back."""
    tier_state._FIRST_BACKOFF_SECONDS = 0.1
    step = module.forward_backward

    def forward_backward():
        if module.step == 9:
            wait_for(lambda: events(module.config.run.dir, "checkpoint_failed"), "a failed upload")
            open(thaw, "w").close()
        return step()

    module.forward_backward = forward_backward


@pytest.mark.slow
def test_a_stalled_server_holds_up_no_step_and_gets_what_it_missed(s3, s3_server, text_data, tmp_path):
    def stall():
        with s3_server.stalled():
            wait_for((tmp_path / "thaw").exists, "the signal to bring S3 back")

    attempt(tmp_path / "run", text_data, s3, "train.steps=2")
    thread = threading.Thread(target=stall, daemon=True)
    thread.start()
    try:
        settings = "train.steps=12", "checkpoint.remote_timeout_seconds=10"
        assert (
            attempt(tmp_path / "run", text_data, s3, *settings, prepare=partial(until_s3_has_failed, tmp_path / "thaw"))
            == 0
        )
    finally:
        (tmp_path / "thaw").touch()
        thread.join()
    assert events(tmp_path / "run", "remote_unread") and list(listed(s3)) == [8, 10, 12]


@pytest.mark.slow
def test_a_dead_server_stops_the_run_only_at_its_limit_and_never_makes_it_start_over(s3, text_data, tmp_path):
    attempt(tmp_path, text_data, s3, "train.steps=2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = {"endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        limits = "train.steps=100000", "checkpoint.remote_timeout_seconds=1", "checkpoint.remote_outage_minutes=0.03"
        assert "checkpoint.remote_outage_minutes=0.03" in attempt(tmp_path, text_data, s3, *limits, **dead)
    assert max(listed(tmp_path)) == RunDir(tmp_path).metrics.entries()[-1]["step"] > 4
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(AssertionError, match="only checkpoints are out of reach"):
        attempt(tmp_path, text_data, s3, **dead)


def test_a_bucket_that_is_not_there_is_refused_before_the_start(s3, text_data, tmp_path):
    assert "Check the bucket" in refusal(*training(tmp_path, text_data, "checkpoint.remote=s3://no-such-bucket/a"))
    assert "is run.dir itself" in refusal(*training(tmp_path, text_data, f"checkpoint.remote={tmp_path}"))


def test_a_large_file_goes_in_parts_and_one_that_is_aborted_leaves_none(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_module, "_PART_BYTES", 5 << 20)
    (tmp_path / "file").write_bytes(data := os.urandom(11 << 20))
    target = locate(s3) / "file"
    client = boto3.client("s3")
    with pytest.raises(ZeroDivisionError):
        target.copy_from(str(tmp_path / "file"), lambda: 1 / 0)
    bucket, _, key = target.path.removeprefix("s3://").partition("/")
    client.create_multipart_upload(Bucket=bucket, Key=key)  # As a killed rank leaves it.
    assert len(client.list_multipart_uploads(Bucket=bucket, Prefix=key)["Uploads"]) == 1 and not target.is_file()
    target.copy_from(str(tmp_path / "file"), lambda: None)
    target.parent.drop_partial_writes()
    assert target.read_bytes() == data and client.head_object(Bucket=bucket, Key=key)["ETag"].endswith('-3"')
    assert not client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")
