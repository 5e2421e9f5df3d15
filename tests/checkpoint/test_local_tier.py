"""The node-local tier, on four ranks that take themselves for two or more nodes."""

import shutil

import pytest

from k3train.checkpoint import tier_state
from k3train.checkpoint.peer_server import PeerFile, ShardServer
from k3train.rundir import RunDir
from k3train.storage import locate
from tests.support.commands import events, k3_json
from tests.support.faults import flip
from tests.support.training import differing, pass_for_the_original, quick, run_loop, saved_tensors

SETTINGS = ["parallel.dp=2", "parallel.tp=2", "train.steps=7", "checkpoint.every_steps=3"]


def tiered(folder, data):
    return quick(folder / "run", data, *SETTINGS, "checkpoint.local_dir=$DISKS/$NODE", "checkpoint.local_every_steps=1")


def go_on(folder, data, nodes, stop_after=None):
    return run_loop(tiered(folder, data), stop_after, nodes=nodes, environment={"DISKS": str(folder)})


@pytest.fixture(scope="module")
def unbroken(text_data, tmp_path_factory):
    """Its nodes have step 5, and the shared file system step 3."""
    folder = tmp_path_factory.mktemp("nodes")
    go_on(folder / "stopped", text_data, "aabb", stop_after=5)
    shutil.rmtree(folder / "stopped/run/checkpoints/step-00000005")
    run_loop(quick(folder / "whole", text_data, *SETTINGS))
    return folder


@pytest.fixture
def stopped(unbroken, tmp_path):
    folder = shutil.copytree(unbroken / "stopped", tmp_path / "copy")
    pass_for_the_original(folder / "run")
    return folder


def shard(folder, node, rank):
    (file,) = folder.glob(f"{node}/*/step-00000005/rank-0000{rank}.safetensors")
    return file


def test_each_shard_is_on_two_nodes_and_only_the_newest_is_kept(stopped):
    assert all(shard(stopped, "a", rank).read_bytes() == shard(stopped, "b", rank).read_bytes() for rank in range(4))
    assert len(list(stopped.glob("[ab]/*/*"))) == 2
    rows = k3_json("checkpoint", "list", stopped / "run")
    assert [(row["step"], row["tiers"]) for row in rows] == [(3, ["shared"]), (5, ["local"])]
    now = k3_json("status", stopped / "run")
    assert (now["checkpoint_step"], now["shared_checkpoint_step"]) == (5, 3)


@pytest.mark.parametrize(
    ("nodes", "damaged", "resumed", "said"),
    [
        ("ccbb", "", (5, "local"), None),
        ("aabb", "a", (5, "local"), ("copy_skipped", "does not match its checksum")),
        ("aabb", "ab", (3, "shared"), ("checkpoint_skipped", "rank-00001.safetensors on b does not match")),
        ("ccdd", "", (3, "shared"), ("checkpoint_skipped", "no node of this attempt has")),
    ],
    ids=["a spare", "one copy damaged", "both damaged", "new nodes"],
)
def test_a_resume_takes_the_newest_that_is_whole(nodes, damaged, resumed, said, stopped, unbroken, text_data):
    for node in damaged:
        flip(-9000)(shard(stopped, node, 1))
    assert go_on(stopped, text_data, nodes) == 0
    assert [(event["step"], event["tier"]) for event in events(stopped / "run", "resume")] == [resumed]
    assert said is None or said[1] in events(stopped / "run", said[0])[0]["reason"]
    assert differing(saved_tensors(stopped / "run"), saved_tensors(unbroken / "whole")) == []


def test_a_load_that_fails_half_way_leaves_nothing_in_a_fresh_start(stopped, unbroken, text_data):
    shutil.rmtree(stopped / "run/checkpoints")
    for node in "ab":
        flip(-9000)(shard(stopped, node, 1))
    assert go_on(stopped, text_data, "aabb") == 0 and not events(stopped / "run", "resume")
    assert differing(saved_tensors(stopped / "run"), saved_tensors(unbroken / "whole")) == []


def test_a_save_that_a_restart_cut_short_is_made_up_for_and_one_bad_disk_is_borne(stopped, text_data):
    shutil.rmtree(stopped / "run/checkpoints")
    (stopped / "c").touch()
    assert go_on(stopped, text_data, "aacc") == 0
    assert [event["step"] for event in events(stopped / "run", "checkpoint", attempt=2, tier="shared")] == [5, 6, 7]
    assert len(events(stopped / "run", "checkpoint_unmirrored")) == 1
    assert RunDir(stopped / "run").path.joinpath("local-checkpoints/step-00000007/manifest.json").exists()


def test_saves_that_cannot_be_committed_do_not_pile_up_on_the_nodes(text_data, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/local-checkpoints").touch()
    config = quick(
        tmp_path / "run",
        text_data,
        "train.steps=9",
        f"checkpoint.local_dir={tmp_path}/a",
        "checkpoint.local_every_steps=1",
    )
    assert run_loop(config, prepare=retry_at_once) == 0
    assert len(events(tmp_path / "run", "checkpoint_failed")) > 5 and len(list(tmp_path.glob("a/*/*"))) == 1


def retry_at_once(_):
    tier_state._FIRST_BACKOFF_SECONDS = 0


def test_a_shard_server_serves_only_shards_and_only_to_its_own_job(tmp_path):
    address = ShardServer(locate(tmp_path / "shards"), "a", "127.0.0.1", "token").address
    name = "step-00000001/rank-00000.safetensors"
    PeerFile(address, name, "token").write_bytes(memoryview(b"0123456789"))
    with pytest.raises(OSError, match="does not have this job's token"):
        PeerFile(address, name, "guess").write_bytes(memoryview(b"spoilt"))
    assert PeerFile(address, name, "token").read_range(8, 5) == b"89"
    (tmp_path / "other").write_text("private")
    with pytest.raises(OSError, match="Forbidden"):
        PeerFile(address, "../other", "token").read_range(0, 5)
